"""One bar for work that has several stages."""

from fuser.contracts.passes import Progress

STEPS = 1000


def part(progress: Progress | None, start: float, end: float) -> Progress:
    """For a stage that fills this share of the bar. It only moves forward, even if the stage counts anew."""
    reached = 0

    def report(done: int, total: int) -> None:
        nonlocal reached
        step = round(STEPS * (start + (end - start) * (done / total if total else 1)))
        if progress is not None and step > reached:
            reached = step
            progress(step, STEPS)

    return report

"""How many processors there are to work on."""

import os


def usable_cores() -> int:
    """Those that this process may run on, which in a container are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

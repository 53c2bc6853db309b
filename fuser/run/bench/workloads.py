"""What `bench` times a model on: prefill and decode at each depth for a decoder, or else one plain run."""

from dataclasses import dataclass

from fuser.errors import FuserError
from fuser.run.inputs.feeds import Feed, Feeder
from fuser.run.inputs.sizes import Sizes
from fuser.run.inputs.specs import Role, is_decoder

SEQUENCE = 128


@dataclass(frozen=True)
class Workload:
    kind: str  # "prefill", "decode" or "run"
    depth: int | None  # tokens in the cache
    prompt: int = SEQUENCE  # tokens in a prefill or a plain run, unless the given shapes say


def is_stepped(feeder: Feeder, *, depths_given: bool) -> bool:
    """Whether this is a decoder whose past and tokens are ours to choose. --depth overrules a given past."""
    given = feeder.given
    return is_decoder(feeder.specs) and not any(
        (spec.name in given.arrays and spec.per_step)
        or (spec.name in given.shapes and spec.role is Role.CACHE and not depths_given)
        for spec in feeder.specs
    )


def feed_for(workload: Workload, feeder: Feeder) -> Feed:
    wanted = Sizes(batch=1, sequence=workload.prompt)
    if workload.depth is None:
        return feeder.feed(wanted)
    # The given shapes choose the batch and the prompt's length. The rest of each step follows from them.
    prompt = feeder.fit(wanted)
    if workload.kind == "decode":
        # Decoding follows at least one token. With none, a merged decoder would take its prompt branch.
        step = Sizes(prompt.batch, 1, max(workload.depth, 1), prompt.encoded)
    else:
        step = Sizes(prompt.batch, prompt.sequence, workload.depth, prompt.encoded)
    feed = feeder.feed(step, given=feeder.given.lasting(feeder.specs))
    if workload.depth and feed.sizes.past != workload.depth:
        raise FuserError(f"its cache has the fixed length {feed.sizes.past}, so --depth does not apply")
    return feed

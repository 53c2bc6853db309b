"""What `bench` times a model on: prefill and decode at each depth for a decoder, or else one plain run."""

from dataclasses import dataclass

from fuser.errors import FuserError
from fuser.runtime.inputs.feeds import Feed, make_feed
from fuser.runtime.inputs.given import Given
from fuser.runtime.inputs.roles import InputSpec, Role, is_decoder
from fuser.runtime.inputs.sizes import Sizes, resolve

SEQUENCE = 128


@dataclass(frozen=True)
class Workload:
    kind: str  # "prefill", "decode" or "run"
    depth: int | None  # tokens in the cache


def is_stepped(specs: list[InputSpec], given: Given) -> bool:
    """Whether this is a decoder whose past and tokens are ours to choose."""
    return is_decoder(specs) and not any(
        (spec.name in given.arrays and spec.per_step)
        or (spec.name in given.shapes and spec.role is Role.CACHE)
        for spec in specs
    )


def feed_for(workload: Workload, specs: list[InputSpec], given: Given) -> Feed:
    wanted = Sizes(batch=1, sequence=SEQUENCE)
    if workload.depth is None:
        return make_feed(specs, wanted, given)
    # The given shapes choose the batch and the prompt's length. The rest of each step follows from them.
    prompt, _ = resolve(specs, wanted, given.shapes)
    if workload.kind == "decode":
        # Decoding follows at least one token. With none, a merged decoder would take its prompt branch.
        step = Sizes(prompt.batch, 1, max(workload.depth, 1))
    else:
        step = Sizes(prompt.batch, prompt.sequence, workload.depth)
    feed = make_feed(specs, step, given.lasting(specs))
    if workload.depth and feed.sizes.past != workload.depth:
        raise FuserError(f"its cache has the fixed length {feed.sizes.past}, so --depth does not apply")
    return feed

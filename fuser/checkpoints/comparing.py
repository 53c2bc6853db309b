"""Runs the graphs of a checkpoint as a user would, and compares their outputs with transformers'."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from fuser.checkpoints.masks import ENCODER_MASK, MASK
from fuser.errors import CheckError
from fuser.results.runs import Tolerance
from fuser.run.engine import Arrays
from fuser.run.inputs.feeds import Feeder
from fuser.run.inputs.sizing import StepSizes
from fuser.run.measured import MeasuredModel
from fuser.run.slices import outputs_in_slices
from fuser.run.verify.comparing import compare
from matchers.interface.inputs import InputKind

TOKENS, DECODER_TOKENS = "input_ids", "decoder_input_ids"
_TOLERANCE = Tolerance(rtol=5e-3, atol=1e-5, accuracy="exact", dtype="float32")
"""It lets one approximation of Gelu stand for another."""


def outputs(paths: Mapping[str, Path], case: Arrays) -> Arrays:
    """`paths` has a `model`, or an `encoder` and a `decoder`. The names in `case` are transformers'."""
    models = {name: MeasuredModel(path, "", path) for name, path in paths.items()}
    if "model" in models:
        model = models["model"]
        return _decode(model, case[TOKENS], {}) if model.interface.is_decoder else _run(model, case)
    states = next(iter(_run(models["encoder"], case).values()))
    given = {"encoder_hidden_states": states, **({ENCODER_MASK: case[MASK]} if MASK in case else {})}
    return _decode(models["decoder"], case[DECODER_TOKENS], given)


def largest_error(expected: Arrays, actual: Arrays, case: Arrays) -> float:
    """As a share of the output's size. The first of `expected` must be given, and any other may."""
    errors = []
    for name in (x for x in expected if x in actual or x == next(iter(expected))):
        if name not in actual:
            raise CheckError(f"gives no {name}")
        want, got = expected[name], actual[name]
        is_per_token = MASK in case and DECODER_TOKENS not in case and want.ndim > 2
        if is_per_token and want.shape == got.shape and want.shape[:2] == case[MASK].shape:
            want, got = want[case[MASK] > 0], got[case[MASK] > 0]
        elif name == "logits" and want.ndim > 2:  # GPT-2's are all near -100, which would hide a fault
            want, got = (x - x.mean(-1, keepdims=True) for x in (want, got))
        if not (found := compare(name, want, got, _TOLERANCE)).passed:
            raise CheckError(f"differs from transformers' model: its {name} {found.problem}")
        errors.append(found.relative_error or 0.0)
    return max(errors)


def _run(model: MeasuredModel, given: Arrays) -> Arrays:
    graph, feed = model.model.graph, {}
    for name in (value.name or "" for value in graph.inputs):
        if name not in given and name != "token_type_ids":
            raise CheckError(f"takes {name!r}, which transformers' model does not")
        feed[name] = given[name] if name in given else np.zeros_like(given[TOKENS])
    names = [value.name or "" for value in graph.outputs]
    return dict(zip(names, outputs_in_slices(model.model, [feed], names)[0], strict=True))


def _decode(model: MeasuredModel, tokens: np.ndarray, given: Arrays) -> Arrays:
    feeder, found, logits = Feeder(model), model.interface, []
    states: Arrays = {}
    for sizes in _steps(feeder, *tokens.shape):
        feed = feeder.feed(sizes).arrays
        feed |= {x.name: np.zeros_like(feed[x.name]) for x in found.of_kind(InputKind.STATE)}
        feed[found.of_kind(InputKind.TOKENS)[0].name] = tokens[:, sizes.past : sizes.total]
        results = _run(model, feed | states | given)
        states = {past: results[present] for past, present in found.presents.items()}
        logits.append(results["logits"])
    return {"logits": np.concatenate(logits, 1)}


def _steps(feeder: Feeder, batch: int, length: int) -> Iterator[StepSizes]:
    """A prompt and a step, unless the model takes one token at a time."""
    first = feeder.fit(StepSizes(batch, length - 1)).sequence
    yield StepSizes(batch, first)
    yield from (StepSizes(batch, 1, past) for past in range(first, length))

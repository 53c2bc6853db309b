"""Inputs for a decoder that the other models of its folder computed.

A trained decoder is chaotic on encoder states of noise, which are also far too large: flan-t5-small's are
about 0.15.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fuser.errors import FuserError
from fuser.run.engine import Arrays
from fuser.run.inputs.feeds import Feeder
from fuser.run.inputs.sizing import StepSizes
from fuser.run.measured import MeasuredModel
from fuser.run.verify.cases import LONG
from fuser.run.verify.modes import RunMode, load
from matchers.interface.inputs import Input, InputKind

_STATES = re.compile(r"(encoder.*|last_)hidden_states?")
_SAMPLE = StepSizes(3, LONG, encoded=LONG)  # no case is larger


def take_samples(feeder: Feeder, others: Sequence[Path]) -> list[str]:
    """Give `feeder` its encoder's states, and the caches that it cannot start itself. Returns the notes."""
    specs = [spec for spec in feeder.interface.inputs if spec.name not in feeder.given.arrays]
    lacks_start = any(x.is_cross for x in specs) and not any(x.kind is InputKind.BRANCH for x in specs)
    if not lacks_start and not _states(specs):
        return []
    notes, encoded = [], None
    for name, outputs in _runs(others, None):
        encoded = next((x for key, x in outputs.items() if _STATES.fullmatch(key) and np.ndim(x) == 3), None)
        if encoded is not None:
            if samples := _fitting(specs, dict.fromkeys(_states(specs), encoded)):
                feeder.samples |= samples
                notes.append(f"the encoder's states are those of {name}")
            break
    for name, outputs in _runs(others, encoded) if lacks_start and encoded is not None else ():
        # A decoder with a past may not return the cross-attention's cache, so only the names pair them.
        by_input = {key.replace("present", "past_key_values"): output for key, output in outputs.items()}
        if samples := _fitting([spec for spec in specs if spec.state], by_input):
            feeder.samples |= samples
            notes.append(f"the caches are those of {name}")
            break
    return notes


def _states(specs: Sequence[Input]) -> list[str]:
    return [spec.name for spec in specs if spec.kind is InputKind.ENCODED or _STATES.fullmatch(spec.name)]


def _runs(paths: Sequence[Path], encoded: object) -> Iterator[tuple[str, Arrays]]:
    """The outputs of each encoder; or, given its states, of each decoder that takes them for a prompt."""
    # A rounded variant has a longer name than the model that it was made from.
    for path in sorted(paths, key=lambda path: len(path.name)):
        try:
            measured = MeasuredModel(path, "", path)
            names = [value.name or "" for value in measured.model.graph.inputs]
            gives_states = any(_STATES.fullmatch(value.name or "") for value in measured.model.graph.outputs)
            states = list(filter(_STATES.fullmatch, names))
            if not (gives_states and not states if encoded is None else states):
                continue
            feeder = Feeder(measured)
            feeder.samples |= _fitting(feeder.interface.inputs, dict.fromkeys(states, encoded))
            with load(measured, RunMode(), feeder.limits) as run:
                outputs = run(feeder.feed(_SAMPLE).arrays)
        except FuserError:
            continue  # its own check says why
        yield path.name, outputs


def _fitting(specs: Sequence[Input], arrays: dict[str, object] | Arrays) -> Arrays:
    """Those that have the rank and the width of the input of their name."""
    return {
        spec.name: array
        for spec in specs
        if isinstance(array := arrays.get(spec.name), np.ndarray)
        and array.size
        and spec.dims
        and array.ndim == len(spec.dims)
        and (spec.dims[-1] == array.shape[-1] or not isinstance(spec.dims[-1], int))
    }

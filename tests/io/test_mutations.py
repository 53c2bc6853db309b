"""Whatever is done to a valid model, `fuse` ends in a correct result or in a one-line error.

Set FUSER_MUTANTS to try more of each kind.
"""

import os
from collections import Counter

import numpy as np
import pytest

import fuser
from tests.io.models import X
from tests.io.mutations import KINDS, mutant
from tests.running import session

COUNT = int(os.environ.get("FUSER_MUTANTS", "100"))


def outputs_of(path):
    loaded = session(path)
    return loaded.run(None, {given.name: X for given in loaded.get_inputs()})


def outcome(data, folder):
    given, output = folder / "mutant.onnx", folder / "fused.onnx"
    given.write_bytes(data)
    output.unlink(missing_ok=True)
    try:
        result = fuser.fuse(given, output)
    except fuser.FuserError as error:
        assert "\n" not in str(error)
        assert not output.exists()
        return "refused"
    try:
        expected = outputs_of(given)
    except Exception:  # onnxruntime's errors share no base class.
        return "invalid, and passed on"
    for actual, wanted in zip(outputs_of(output), expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        scale = np.abs(wanted[np.isfinite(wanted)].astype(np.float64)).max(initial=0)
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-5 * scale)
    return "fused" if result.report.count("fused") else "unchanged"


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_mutants(kind, tmp_path):
    outcomes = Counter()
    for seed in range(COUNT):
        try:
            outcomes[outcome(mutant(kind, seed), tmp_path)] += 1
        except Exception as error:
            error.add_note(f"in mutant({kind!r}, {seed})")
            raise
    assert outcomes["refused"] and outcomes["fused"], outcomes

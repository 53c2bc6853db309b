"""Every model of the corpus, fused with no options, runs as it is deployed: with optimization on."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest

import fuser
from fuser.run.engine import Engine, EngineError, SessionSettings
from fuser.run.inputs.feeds import Feeder
from fuser.run.inputs.sizing import StepSizes
from fuser.run.isolation import Limits, borrowed
from fuser.run.measured import MeasuredModel
from fuser.targets.profile_files import SHIPPED
from tests.models.exports import TARGETS, assert_reasons_agree
from tests.report.totals import assert_totals_add_up
from tests.weights.checking import nodes

ROOT = Path(__file__).resolve().parents[2]
OWN = sorted(path for path in ROOT.glob("onnx_models/*/*.onnx") if not path.name.startswith("invalid_"))
SHARED = [
    path
    for folder in ("layers", "exports", "modern", "reports")
    for path in sorted(ROOT.parent.glob(f"shared/models/{folder}/*.onnx"))
    if path.name not in {own.name for own in OWN}
]
# onnxruntime refuses or miscomputes these, and fusing repairs them.
BROKEN = ("half_level4_shared_scales", "nvfp4", "zero_points_one_per_byte", "zero_points_packed_column")
# As a share of an output's largest value. Products that round their activations to int8 differ the most.
TOLERANCE = {"float32": 2e-4, "float16": 1e-2, "int8": 5e-2}


def feeds_of(path):
    """Those beside the model, or else a prompt and a token."""
    if not (stored := path.with_suffix(".npz")).exists():
        feeder = Feeder(MeasuredModel(path, "model", None))
        return [feeder.feed(sizes).arrays for sizes in (StepSizes(2, 9), StepSizes(1, 1, 7))]
    feeds = defaultdict(dict)
    for key, array in np.load(stored).items():
        number, _, name = key.partition("/")
        feeds[number if name else ""][name or key] = array
    return list(feeds.values())


def outputs(model, feeds, **settings):
    """In another process, so that a crash fails one test."""
    with borrowed(Limits.for_job(0)) as child:
        child.hold(Engine, model, SessionSettings(threads=1, **settings))
        return [child.call("run", feed) for feed in feeds]


def reference(path, original, feeds):
    """What the original gives without optimization. Some models of bug reports bring their right outputs."""
    if path.stem in BROKEN:
        return [
            {value.name: feeds[0][f"expected_{place}"] for place, value in enumerate(original.graph.output)}
        ]
    try:
        return outputs(path, feeds, optimize=False)
    except EngineError as error:
        pytest.skip(f"the original does not run: {error}")


def rounds_activations(model):
    levels = (attr.i for node in nodes(model) for attr in node.attribute if attr.name == "accuracy_level")
    return 4 in levels


def ends_in_an_empty_input(model):
    return [node.name for node in nodes(model) if node.input and not node.input[-1]]


def leaves_out_an_argument(model):
    counts = {function.name: len(function.input) for function in model.functions}
    return any(
        len(node.input) < counts.get(node.op_type, 0) or "" in node.input[: counts.get(node.op_type, 0)]
        for node in nodes(model)
    )


@pytest.mark.slow
@pytest.mark.parametrize("path", OWN + SHARED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_output_runs_optimized_and_gives_the_originals_results(path):
    original, feeds = onnx.load(path), feeds_of(path)
    # Only these can hand an empty input on. The nodes that we make are the same on the other targets.
    gaps = ends_in_an_empty_input(original) or leaves_out_an_argument(original)
    results = {target: fuser.fuse(path, target=target) for target in (SHIPPED if gaps else TARGETS)}
    for result in results.values():
        assert not ends_in_an_empty_input(result.model)
        assert_reasons_agree(result.report)
        assert not [x for x in result.report.layers if x.reason and x.reason.code == "check-failed"]
    assert_totals_add_up(results["fuser"].report)
    expected = reference(path, original, feeds)
    for target in TARGETS:
        written = results[target].model.SerializeToString()
        found = outputs(written, feeds, exact=True, tiled=target == "fuser")
        for wanted, given in zip(expected, found, strict=True):
            for name, want in wanted.items():
                share = TOLERANCE.get("int8" if rounds_activations(original) else given[name].dtype.name, 0)
                assert given[name].shape == want.shape
                limit = share * float(np.abs(want[np.isfinite(want)]).max(initial=0))
                np.testing.assert_allclose(
                    given[name], want, rtol=0, atol=limit, err_msg=f"{name} on {target}"
                )

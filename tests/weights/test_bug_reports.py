"""Models written after public bug reports, with the outputs that they should give."""

import numpy as np
import pytest

import fuser
from tests.running import assert_close, run

CODEBOOKS = ("bnb4_node", "nvfp4", "mxfp4_lookup")
OTHERS = ("awq_scale_on_weight", "zero_points_one_per_byte", "zero_points_packed_column")


@pytest.mark.parametrize("name", CODEBOOKS + OTHERS)
def test_it_fuses_and_gives_the_right_output(shared_models, target, name):
    path = shared_models / "reports" / f"{name}.onnx"
    feeds = dict(np.load(path.with_suffix(".npz")))
    expected = feeds.pop("expected_0")
    result = fuser.fuse(path, target=target)
    (report,) = result.report.weights
    assert (report.status == "left") == ((name, target) == ("bnb4_node", "onnxruntime"))
    assert report.bits == 4 or target != "fuser"
    assert_close(run(result.model, feeds), [expected.astype(np.float32)])

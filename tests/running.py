"""Running a model in onnxruntime, and comparing its results."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import fuser
from fuser.formats import DOMAIN

# As a share of an output's largest value. One wrong code or scale moves an output by far more.
TOLERANCE = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-12}


def native_library():
    """Models written for the `fuser` target run only with it, so the test skips without."""
    try:
        return fuser.ops_library_path()
    except fuser.FuserError as error:
        pytest.skip(str(error))


def session(model, optimize=False, threads=1):
    """Unoptimized by default, since onnxruntime would fuse some chains itself, with int8 activations.

    Our operators are registered only for a model in memory that imports them: any other must load without.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if not isinstance(model, onnx.ModelProto):
        return ort.InferenceSession(str(model), options, ["CPUExecutionProvider"])
    if all(opset.domain != DOMAIN for opset in model.opset_import):
        return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    native_library()
    return fuser.session(model.SerializeToString(), options)


def run(model, feed, **options):
    return session(model, **options).run(None, feed)


def run_each(model, feeds, **options):
    loaded = session(model, **options)
    return [loaded.run(None, feed) for feed in feeds]


def assert_close(actual, expected, tolerance=None, *, pointwise=False, message=""):
    """Of two arrays, or two lists of them. `tolerance` is a number, or one for each type's name.

    It is a share of the array's largest value. If `pointwise`, it is a share of 1 plus each value, and
    float16 may be off by one rounding more.
    """
    if isinstance(expected, np.ndarray):
        actual, expected = [actual], [expected]
    tolerance = tolerance or TOLERANCE
    for got, want in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), message
        share = tolerance[want.dtype.name] if isinstance(tolerance, dict) else tolerance
        if pointwise:
            limits = {"rtol": share + 2**-10 * (want.dtype == np.float16), "atol": share}
        else:
            limits = {"rtol": 0, "atol": share * float(np.abs(want[np.isfinite(want)]).max(initial=0))}
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), **limits, err_msg=message)

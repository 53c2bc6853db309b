"""Arrays to and from onnxruntime, in the types that numpy lacks too."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from fuser.bitpack import pack_bits

# Types that onnxruntime does not take from numpy: their ONNX type number and width in bits.
_FOREIGN = {
    np.dtype(ml_dtypes.bfloat16): (16, 16),
    np.dtype(ml_dtypes.uint4): (21, 4),
    np.dtype(ml_dtypes.int4): (22, 4),
    np.dtype(ml_dtypes.uint2): (25, 2),
    np.dtype(ml_dtypes.int2): (26, 2),
}


def to_value(array: NDArray[Any]) -> Any:
    if array.dtype.kind == "O":
        return array  # an OrtValue cannot be made of strings, but `run` takes them as they are
    if array.dtype not in _FOREIGN:
        return ort.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"))
    number, bits = _FOREIGN[array.dtype]
    raw = array.ravel().view(np.uint8)
    if bits < 8:
        raw = pack_bits(raw & np.uint8(2**bits - 1), bits)
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, number)
    ctypes.memmove(value.data_ptr(), raw.tobytes(), raw.nbytes)
    return value


def from_value(value: Any) -> Any:
    if value.data_type() != "tensor(bfloat16)":
        return value.numpy()
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(raw, ml_dtypes.bfloat16).reshape(value.shape())

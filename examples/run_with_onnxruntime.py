"""Run a fused model in plain onnxruntime, on a machine that need not have onnx-fuser.

onnx-fuser fuse exported/ fused/ --target fuser
python examples/run_with_onnxruntime.py fused/model.onnx inputs.npz outputs.npz
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

model, inputs, outputs = map(Path, sys.argv[1:])

options = onnxruntime.SessionOptions()
for library in model.absolute().parent.glob("libonnx_fuser.*"):  # a stock target has none
    options.register_custom_ops_library(str(library))
session = onnxruntime.InferenceSession(model, options)

names = [output.name for output in session.get_outputs()]
np.savez(outputs, **dict(zip(names, session.run(names, dict(np.load(inputs))), strict=True)))

"""Runs pickled (model, feeds) pairs from standard input. It imports little, as an emulator runs it."""

import pickle
import sys

import onnxruntime as ort

options = ort.SessionOptions()
options.intra_op_num_threads = 1
options.log_severity_level = 4
results = []
for model, feeds in pickle.load(sys.stdin.buffer):
    results.append(ort.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feeds)[0])
pickle.dump(results, sys.stdout.buffer)

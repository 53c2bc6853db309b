"""Answer a prompt with an encoder-decoder, such as T5 or BART, whose cache stays in one buffer.

onnx-fuser fuse hf:google-t5/t5-small translator/ --fast
python examples/translate_with_onnxruntime.py translator/ "translate English to German: How old are you?"

It takes a checkpoint's two models, and optimum's encoder and merged decoder.
"""

import json
import sys
from pathlib import Path

import numpy as np
from onnxruntime import OrtValue, SessionOptions
from tokenizers import Tokenizer

import fuser

NEW_TOKENS = 48
folder, prompt = Path(sys.argv[1]), sys.argv[2]

config = json.loads((folder / "config.json").read_text())
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
ids = np.array([tokenizer.encode(prompt).ids])
mask = np.ones_like(ids)
merged = next(folder.rglob("decoder_model_merged.onnx"), None)
encoder = fuser.session(merged.with_name("encoder_model.onnx") if merged else folder / "encoder/model.onnx")
states, *encoded = encoder.run(None, {"input_ids": ids, "attention_mask": mask})

options = SessionOptions()
options.log_severity_level = 3  # onnxruntime warns of every optional input
decoder = fuser.session(merged or folder / "decoder/model.onnx", options)
binding, cross = decoder.io_binding(), []
if merged:
    binding.bind_cpu_input("encoder_hidden_states", states)
for output, array in zip(encoder.get_outputs()[1:], encoded, strict=True):  # cross-attention's
    binding.bind_cpu_input(output.name.replace("present", "past"), array)
binding.bind_cpu_input("encoder_attention_mask", mask)
binding.bind_output("logits")
for past in (each for each in decoder.get_inputs() if each.name.startswith("past_key_values")):
    _, heads, _, size = past.shape
    # A merged decoder's first run computes the keys and values of cross-attention. Later ones read them.
    room = len(ids[0]) if ".encoder." in past.name else NEW_TOKENS
    buffer = OrtValue.ortvalue_from_numpy(np.zeros((1, heads, room, size), np.float32))
    binding.bind_ortvalue_input(past.name, buffer)
    present = past.name.replace("past_key_values", "present")
    binding.bind_ortvalue_output(present, buffer)
    if ".encoder." in past.name:
        cross.append(present)

tokens = [config["decoder_start_token_id"]]
for cached in range(NEW_TOKENS):
    binding.bind_cpu_input("input_ids", np.array([tokens[cached:]]))
    if merged:
        binding.bind_cpu_input("use_cache_branch", np.array([cached > 0]))
    length = OrtValue.ortvalue_from_numpy(np.array([cached], np.int32))
    binding.bind_ortvalue_input("past_sequence_length", length)  # bind_cpu_input knows no optional input
    decoder.run_with_iobinding(binding)
    tokens.append(int(binding.get_outputs()[0].numpy().argmax()))
    if tokens[-1] == config["eos_token_id"]:
        break
    for present in cross:
        binding.bind_output(present)  # from now on they are empty
print(tokenizer.decode(tokens[1:]))

"""Answer a prompt with an encoder-decoder, such as T5 or BART, through optimum.

pip install "optimum-onnx[onnxruntime]"
onnx-fuser fuse exported/ fused/ --fast
python examples/translate_with_optimum.py fused/ "translate English to German: How old are you?"
"""

import sys

import onnxruntime
from optimum.onnxruntime import ORTModelForSeq2SeqLM
from transformers import AutoTokenizer

import fuser

NEW_TOKENS = 48
folder, prompt = sys.argv[1:]

options = onnxruntime.SessionOptions()
options.register_custom_ops_library(fuser.ops_library_path())
model = ORTModelForSeq2SeqLM.from_pretrained(folder, session_options=options, use_merged=False)

tokenizer = AutoTokenizer.from_pretrained(folder)
inputs = tokenizer(prompt, return_token_type_ids=False, return_tensors="pt")
(tokens,) = model.generate(**inputs, max_new_tokens=NEW_TOKENS)
print(tokenizer.decode(tokens, skip_special_tokens=True))

"""Answer a prompt with transformers' `generate`, through optimum.

pip install "optimum-onnx[onnxruntime]"
onnx-fuser fuse exported/ fused/ --fast
python examples/generate_with_optimum.py fused/ "What is the capital of France?"
"""

import sys

import onnxruntime
from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer

import fuser

NEW_TOKENS = 48
folder, prompt = sys.argv[1:]

options = onnxruntime.SessionOptions()
options.register_custom_ops_library(fuser.ops_library_path())
model = ORTModelForCausalLM.from_pretrained(folder, session_options=options)

tokenizer = AutoTokenizer.from_pretrained(folder)
is_chat = bool(tokenizer.chat_template)  # a base model continues the text as it is
if is_chat:
    chat = [{"role": "user", "content": prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
inputs = tokenizer(prompt, add_special_tokens=not is_chat, return_token_type_ids=False, return_tensors="pt")
(tokens,) = model.generate(**inputs, max_new_tokens=NEW_TOKENS)
print(tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True))

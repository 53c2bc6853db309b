"""Answer each prompt with onnxruntime-genai. Several prompts run as one padded batch.

onnx-fuser fuse hf:HuggingFaceTB/SmolLM2-360M-Instruct chat/ --fast
python examples/generate_with_genai.py chat/ "What is the capital of France?"
"""

import json
import sys

import numpy as np
import onnxruntime_genai as og

NEW_TOKENS = 48
folder, *prompts = sys.argv[1:]

model = og.Model(folder)
tokenizer = og.Tokenizer(model)
try:
    prompts = [tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": x}])) for x in prompts]
except RuntimeError as error:  # a base model has no template
    print(f"Continuing the text as it is: {error}", file=sys.stderr)
tokens = tokenizer.encode_batch(prompts)
length = tokens.shape()[1]

params = og.GeneratorParams(model)
params.set_search_options(batch_size=len(prompts), max_length=length + NEW_TOKENS)
generator = og.Generator(model, params)
generator.append_tokens(tokens)
while not generator.is_done():
    generator.generate_next_token()

special = [tokenizer.pad_token_id, *tokenizer.eos_token_ids]
for row in range(len(prompts)):
    answer = generator.get_sequence(row)[length:]
    print(tokenizer.decode(answer[~np.isin(answer, special)]))

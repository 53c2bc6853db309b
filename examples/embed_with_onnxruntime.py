"""Print how alike the first sentence is to each of the others, by the mean of their tokens' states.

onnx-fuser fuse hf:sentence-transformers/all-MiniLM-L6-v2 embedder/ --fast
python examples/embed_with_onnxruntime.py embedder/ "A cat sleeps" "A kitten naps" "Rates rose"
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import fuser

folder, sentences = Path(sys.argv[1]), sys.argv[2:]

tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
tokenizer.enable_padding(**(tokenizer.padding or {}) | {"length": None})
texts = tokenizer.encode_batch(sentences)
tokens, mask = np.array([x.ids for x in texts]), np.array([x.attention_mask for x in texts])
given = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}

session = fuser.session(next(folder.rglob("model.onnx")))
states = session.run(None, {x.name: given[x.name] for x in session.get_inputs()})[0]
embeddings = (states * mask[..., None]).sum(1)
embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
for sentence, embedding in zip(sentences[1:], embeddings[1:], strict=True):
    print(f"{embedding @ embeddings[0]:.4f} {sentence}")

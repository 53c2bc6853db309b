"""Print how alike the first sentence is to each of the others, with sentence-transformers.

pip install "sentence-transformers[onnx]"
onnx-fuser fuse exported/ fused/ --fast
python examples/embed_with_sentence_transformers.py fused/ "A cat sleeps" "A kitten naps" "Rates rose"
"""

import sys

import onnxruntime
from sentence_transformers import SentenceTransformer

import fuser

folder, *sentences = sys.argv[1:]

options = onnxruntime.SessionOptions()
options.register_custom_ops_library(fuser.ops_library_path())
model = SentenceTransformer(
    folder, backend="onnx", model_kwargs={"session_options": options, "provider": "CPUExecutionProvider"}
)

embeddings = model.encode(sentences)
for sentence, score in zip(sentences[1:], model.similarity(embeddings[:1], embeddings[1:])[0], strict=True):
    print(f"{score:.4f} {sentence}")

"""A whole Llama decoder with random int4 weights, spelled as a plain export spells it.

It has rotary positions, a causal and padding mask, grouped heads and a growing cache. Its input is
embedded tokens, because a step barely reads the table.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from benchmarks.llama_shaped import HEAD_SIZE, Size, _Builder
from fuser import io

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_ROTARY_BASE = 500_000.0


def write(size: Size, key_heads: int, path: Path) -> None:
    x = ir.val("inputs_embeds", _FLOAT, ["batch", "sequence", size.hidden])
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": 21}, name=size.name)
    builder = _DecoderBuilder(graph, size, key_heads)
    for layer in range(size.layers):
        x = builder.op("Add", x, builder.attention(str(layer), builder.norm(x)))
        x = builder.op("Add", x, builder.mlp(str(layer), builder.norm(x)))
    logits = builder.linear("lm_head", builder.norm(x), size.hidden, size.vocabulary)
    graph.outputs.insert(0, _declared(logits, "logits", ["batch", "sequence", size.vocabulary]))
    model = ir.Model(graph, ir_version=10)
    io.save(model, path, source=io.Source(model), external_data=True)


def _declared(value: ir.Value, name: str, shape: list[int | str]) -> ir.Value:
    value.name, value.dtype, value.shape = name, _FLOAT, ir.Shape(shape)
    return value


class _DecoderBuilder(_Builder):
    def __init__(self, graph: ir.Graph, size: Size, key_heads: int) -> None:
        super().__init__(graph, size)
        self._key_heads, self._heads = key_heads, size.hidden // HEAD_SIZE
        padding = ir.val("attention_mask", _INT64, ["batch", "total"])
        positions = ir.val("position_ids", _INT64, ["batch", "sequence"])
        self._pasts = {
            name: ir.val(f"past_key_values.{name}", _FLOAT, ["batch", key_heads, "past", HEAD_SIZE])
            for name in (f"{layer}.{kind}" for layer in range(size.layers) for kind in ("key", "value"))
        }
        graph.inputs.extend([padding, positions, *self._pasts.values()])
        self._cos, self._sin = self._rotary_tables(positions)
        self._mask = self._causal_mask(padding, positions)

    def norm(self, x: ir.Value) -> ir.Value:
        gain = self._random(
            f"gain.{len(self._graph)}",
            _FLOAT,
            [self._size.hidden],
            lambda rng: rng.uniform(0.5, 1.5, self._size.hidden).astype(np.float32),
        )
        return self.op("Mul", gain, super().norm(x))

    def attention(self, layer: str, x: ir.Value) -> ir.Value:
        hidden = self._size.hidden

        def heads(name: str, count: int) -> ir.Value:
            projected = self.linear(f"{layer}.{name}", x, hidden, count * HEAD_SIZE)
            split = self.op("Reshape", projected, self._ints(0, 0, count, HEAD_SIZE))
            return self.op("Transpose", split, perm=[0, 2, 1, 3])

        queries = self._rotated(heads("q_proj", self._heads))
        keys = self._cached(f"{layer}.key", self._rotated(heads("k_proj", self._key_heads)))
        values = self._cached(f"{layer}.value", heads("v_proj", self._key_heads))
        scores = self.op("MatMul", queries, self.op("Transpose", self._repeated(keys), perm=[0, 1, 3, 2]))
        scaled = self.op("Mul", scores, self._scalar(HEAD_SIZE**-0.5, np.float32))
        odds = self.op("Softmax", self.op("Add", scaled, self._mask), axis=-1)
        mixed = self.op("Transpose", self.op("MatMul", odds, self._repeated(values)), perm=[0, 2, 1, 3])
        return self.linear(
            f"{layer}.o_proj", self.op("Reshape", mixed, self._ints(0, 0, hidden)), hidden, hidden
        )

    def _rotary_tables(self, positions: ir.Value) -> tuple[ir.Value, ir.Value]:
        rates = _ROTARY_BASE ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        places = self.op("Unsqueeze", self.op("Cast", positions, to=_FLOAT), self._ints(1, 3))
        angles = self.op("Mul", places, self._stored("inv_freq", ir.Tensor(rates.astype(np.float32))))
        both = self.op("Concat", angles, angles, axis=-1)
        return self.op("Cos", both), self.op("Sin", both)

    def _causal_mask(self, padding: ir.Value, positions: ir.Value) -> ir.Value:
        zero, one = self._scalar(0, np.int64), self._scalar(1, np.int64)
        seen = self.op("Gather", self.op("Shape", self._pasts["0.key"]), self._scalar(2, np.int64))
        total = self.op("Add", seen, self.op("Gather", self.op("Shape", positions), one))
        queries = self.op("Unsqueeze", self.op("Range", seen, total, one), self._ints(1))
        causal = self.op("LessOrEqual", self.op("Range", zero, total, one), queries)
        real = self.op("Unsqueeze", self.op("Cast", padding, to=ir.DataType.BOOL), self._ints(1, 2))
        hidden = self._scalar(float(np.finfo(np.float32).min), np.float32)
        return self.op("Where", self.op("And", causal, real), self._scalar(0, np.float32), hidden)

    def _rotated(self, x: ir.Value) -> ir.Value:
        first, second = (
            self.op("Slice", x, self._ints(start), self._ints(start + HEAD_SIZE // 2), self._ints(3))
            for start in (0, HEAD_SIZE // 2)
        )
        turned = self.op("Concat", self.op("Neg", second), first, axis=-1)
        return self.op("Add", self.op("Mul", x, self._cos), self.op("Mul", turned, self._sin))

    def _cached(self, name: str, new: ir.Value) -> ir.Value:
        present = self.op("Concat", self._pasts[name], new, axis=2)
        shape: list[int | str] = ["batch", self._key_heads, "total", HEAD_SIZE]
        self._graph.outputs.append(_declared(present, f"present.{name}", shape))
        return present

    def _repeated(self, x: ir.Value) -> ir.Value:
        copies = self._ints(1, 1, self._heads // self._key_heads, 1, 1)
        spread = self.op("Expand", self.op("Unsqueeze", x, self._ints(2)), copies)
        return self.op("Reshape", spread, self._ints(0, self._heads, -1, HEAD_SIZE))

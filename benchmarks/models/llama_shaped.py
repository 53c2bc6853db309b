"""Decoders with Llama's weight shapes and random int4 weights, written one tensor at a time.

Each weight is a chain: unpack -> broadcast scales -> dequantize -> transpose -> MatMul. The input is
hidden states: an embedding table, which a run barely reads, would flatter the figures for memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from fuser import io
from fuser.probing.model_builder import ModelBuilder, onnx_type

BLOCK_SIZE = 32
HEAD_SIZE = 64
_ROTARY_BASE = 500_000.0
_CODE_DEVIATION = 4.6
"""Of codes drawn evenly from 0 to 15."""


@dataclass(frozen=True)
class Size:
    layers: int = 32
    hidden: int = 4096
    intermediate: int = 11008
    vocabulary: int = 32000

    @property
    def weights(self) -> int:
        return 7 * self.layers + 1

    @property
    def name(self) -> str:
        return f"llama-{self.layers}x{self.hidden}x{self.intermediate}x{self.vocabulary}"


def write(size: Size, path: Path, key_heads: int | None = None) -> None:
    """With `key_heads` it is a whole decoder, as a plain export spells it. Without, it has only weights."""
    model = build(size, key_heads)
    io.save(model, path, source=io.Source(model), external_data=True)


def write_latent(size: Size, path: Path) -> None:
    """A whole decoder with latent attention."""
    model = _LatentDecoder(size, 1).finished()
    io.save(model, path, source=io.Source(model), external_data=True)


def build(size: Size, key_heads: int | None = None) -> ir.Model:
    """No weight exists until it is read."""
    if key_heads is None:
        return _Layers(size, "hidden_states", ["tokens"]).finished()
    return _Decoder(size, key_heads).finished()


class _Layers(ModelBuilder):
    def __init__(self, size: Size, given: str, rows: list[str]) -> None:
        super().__init__()
        self._size = size
        self._weights: dict[str, ir.LazyTensor] = {}
        self.declare(np.float32, [*rows, size.hidden], given)
        self.output("logits", np.float32, [*rows, size.vocabulary])

    def finished(self) -> ir.Model:
        x = self.inputs[0].name
        for layer in range(self._size.layers):
            x = self.op("Add", x, self.attention(str(layer), self.norm(x)))
            x = self.op("Add", x, self.mlp(str(layer), self.norm(x)))
        self.linear("lm_head", self.norm(x), self._size.hidden, self._size.vocabulary)
        self.nodes[-1].output[0] = "logits"
        model = ir.serde.deserialize_model(self.model(name=self._size.name))
        # Protobuf holds no lazy tensor, so the weights were declared as inputs.
        for value in list(model.graph.inputs):
            if value.name in self._weights:
                model.graph.inputs.remove(value)
                value.const_value = self._weights[value.name]
                model.graph.register_initializer(value)
        return model

    def op(self, op: str, *inputs: str, **attributes: Any) -> str:
        return str(self.node(op, *inputs, **attributes))

    def norm(self, x: str) -> str:
        power = self.op("ReduceMean", self.op("Mul", x, x), self._ints(-1))
        return self.op("Div", x, self.op("Sqrt", self.op("Add", power, self._scalar(1e-5, np.float32))))

    def attention(self, layer: str, x: str) -> str:
        """Without positions, mask or cache, which hold no weights."""
        hidden = self._size.hidden

        def heads(name: str, perm: list[int]) -> str:
            projected = self.linear(f"{layer}.{name}", x, hidden, hidden)
            return self.op(
                "Transpose", self.op("Reshape", projected, self._ints(0, -1, HEAD_SIZE)), perm=perm
            )

        scores = self.op("MatMul", heads("q_proj", [1, 0, 2]), heads("k_proj", [1, 2, 0]))
        odds = self.op("Softmax", self.op("Mul", scores, self._scalar(HEAD_SIZE**-0.5, np.float32)))
        mixed = self.op("Transpose", self.op("MatMul", odds, heads("v_proj", [1, 0, 2])), perm=[1, 0, 2])
        return self.linear(
            f"{layer}.o_proj", self.op("Reshape", mixed, self._ints(0, hidden)), hidden, hidden
        )

    def mlp(self, layer: str, x: str) -> str:
        hidden, wide = self._size.hidden, self._size.intermediate
        gate = self.linear(f"{layer}.gate_proj", x, hidden, wide)
        up = self.linear(f"{layer}.up_proj", x, hidden, wide)
        gated = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.linear(f"{layer}.down_proj", gated, wide, hidden)

    def linear(self, name: str, x: str, k: int, n: int) -> str:
        blocks = k // BLOCK_SIZE

        def draw_codes(rng: np.random.Generator) -> NDArray[Any]:
            return np.frombuffer(rng.bytes(n * k // 2), np.uint8)

        def draw_scales(rng: np.random.Generator) -> NDArray[Any]:
            # Of either sign, so that the codes' mean cancels, and of a size that keeps unit variance.
            sizes = rng.uniform(0.5, 1.5, n * blocks) / (_CODE_DEVIATION * math.sqrt(k))
            return np.asarray(sizes * rng.choice([-1, 1], n * blocks), np.float32)

        packed = self._random(f"{name}.packed", np.uint8, (n, k // 2, 1), draw_codes)
        scales = self._random(f"{name}.scales", np.float32, (n, blocks, 1), draw_scales)
        low = self.op("BitwiseAnd", packed, self._scalar(15, np.uint8))
        high = self.op("BitShift", packed, self._scalar(4, np.uint8), direction="RIGHT")
        codes = self.op("Reshape", self.op("Concat", low, high, axis=2), self._ints(n, k))
        spread = self.op(
            "Reshape", self.op("Expand", scales, self._ints(n, blocks, BLOCK_SIZE)), self._ints(n, k)
        )
        centred = self.op("Sub", self.op("Cast", codes, to=ir.DataType.FLOAT), self._scalar(8, np.float32))
        return self.op("MatMul", x, self.op("Transpose", self.op("Mul", centred, spread), perm=[1, 0]))

    def _random(
        self,
        name: str,
        dtype: DTypeLike,
        shape: Sequence[int],
        draw: Callable[[np.random.Generator], NDArray[Any]],
    ) -> str:
        def make() -> ir.TensorProtocol:
            return ir.Tensor(draw(np.random.default_rng(list(name.encode()))).reshape(shape))

        self._weights[name] = ir.LazyTensor(make, ir.DataType(onnx_type(dtype)), ir.Shape(shape))
        return self.declare(dtype, shape, name)

    def _ints(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64), f"ints{list(values)}")

    def _scalar(self, value: float, dtype: type[np.generic]) -> str:
        return self.constant(np.array(value, dtype), f"{dtype.__name__}({value})")


class _Decoder(_Layers):
    """It adds rotary positions, a causal and padding mask, grouped heads and a growing cache."""

    def __init__(self, size: Size, key_heads: int) -> None:
        super().__init__(size, "inputs_embeds", ["batch", "sequence"])
        self._key_heads, self._heads = key_heads, size.hidden // HEAD_SIZE
        padding = self.declare(np.int64, ["batch", "total"], "attention_mask")
        positions = self.declare(np.int64, ["batch", "sequence"], "position_ids")
        self._cos, self._sin = self._rotary_tables(positions)
        self._mask = self._causal_mask(padding, positions)

    def norm(self, x: str) -> str:
        gain = self._random(
            f"gain.{len(self.nodes)}",
            np.float32,
            [self._size.hidden],
            lambda rng: rng.uniform(0.5, 1.5, self._size.hidden).astype(np.float32),
        )
        return self.op("Mul", gain, super().norm(x))

    def attention(self, layer: str, x: str) -> str:
        hidden = self._size.hidden

        def heads(name: str, count: int) -> str:
            projected = self.linear(f"{layer}.{name}", x, hidden, count * HEAD_SIZE)
            split = self.op("Reshape", projected, self._ints(0, 0, count, HEAD_SIZE))
            return self.op("Transpose", split, perm=[0, 2, 1, 3])

        queries = self._rotated(heads("q_proj", self._heads))
        keys = self._cached(f"{layer}.key", self._rotated(heads("k_proj", self._key_heads)))
        values = self._cached(f"{layer}.value", heads("v_proj", self._key_heads))
        return self._attended(layer, queries, self._repeated(keys), self._repeated(values), HEAD_SIZE, hidden)

    def _attended(self, layer: str, queries: str, keys: str, values: str, size: int, width: int) -> str:
        """`size` is that of a key, and `width` that of all heads' values."""
        scores = self.op("MatMul", queries, self.op("Transpose", keys, perm=[0, 1, 3, 2]))
        scaled = self.op("Mul", scores, self._scalar(size**-0.5, np.float32))
        odds = self.op("Softmax", self.op("Add", scaled, self._mask), axis=-1)
        mixed = self.op("Transpose", self.op("MatMul", odds, values), perm=[0, 2, 1, 3])
        rows = self.op("Reshape", mixed, self._ints(0, 0, width))
        return self.linear(f"{layer}.o_proj", rows, width, self._size.hidden)

    def _rotary_tables(self, positions: str) -> tuple[str, str]:
        rates = _ROTARY_BASE ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        places = self.op("Unsqueeze", self.op("Cast", positions, to=ir.DataType.FLOAT), self._ints(1, 3))
        angles = self.op("Mul", places, self.constant(rates.astype(np.float32), "inv_freq"))
        both = self.op("Concat", angles, angles, axis=-1)
        return self.op("Cos", both), self.op("Sin", both)

    def _causal_mask(self, padding: str, positions: str) -> str:
        zero, one = self._scalar(0, np.int64), self._scalar(1, np.int64)
        seen = self.op("Gather", self.op("Shape", "past_key_values.0.key"), self._scalar(2, np.int64))
        total = self.op("Add", seen, self.op("Gather", self.op("Shape", positions), one))
        queries = self.op("Unsqueeze", self.op("Range", seen, total, one), self._ints(1))
        causal = self.op("LessOrEqual", self.op("Range", zero, total, one), queries)
        real = self.op("Unsqueeze", self.op("Cast", padding, to=ir.DataType.BOOL), self._ints(1, 2))
        hidden = self._scalar(float(np.finfo(np.float32).min), np.float32)
        return self.op("Where", self.op("And", causal, real), self._scalar(0, np.float32), hidden)

    def _rotated(self, x: str) -> str:
        first, second = (
            self.op("Slice", x, self._ints(start), self._ints(start + HEAD_SIZE // 2), self._ints(3))
            for start in (0, HEAD_SIZE // 2)
        )
        turned = self.op("Concat", self.op("Neg", second), first, axis=-1)
        return self.op("Add", self.op("Mul", x, self._cos), self.op("Mul", turned, self._sin))

    def _cached(self, name: str, new: str, size: int = HEAD_SIZE) -> str:
        past, present = f"past_key_values.{name}", f"present.{name}"
        self.declare(np.float32, ["batch", self._key_heads, "past", size], past)
        self.output(present, np.float32, ["batch", self._key_heads, "total", size])
        return self.op("Concat", past, new, outputs=[present], axis=2)

    def _repeated(self, x: str) -> str:
        copies = self._ints(1, 1, self._heads // self._key_heads, 1, 1)
        spread = self.op("Expand", self.op("Unsqueeze", x, self._ints(2)), copies)
        return self.op("Reshape", spread, self._ints(0, self._heads, -1, HEAD_SIZE))


class _LatentDecoder(_Decoder):
    """Its attention is that of DeepSeek-V2-Lite, as transformers exports it: the cache holds the latents."""

    HEADS, LATENT, PART = 16, 512, 128
    """A head's value is one part, and its key is another and then the rotary's features."""

    def attention(self, layer: str, x: str) -> str:
        hidden, heads, part = self._size.hidden, self.HEADS, self.PART

        def by_heads(rows: str, widths: list[int]) -> list[str]:
            apart = self.op("Reshape", rows, self._ints(0, -1, heads, sum(widths)))
            turned = self.op("Transpose", apart, perm=[0, 2, 1, 3])
            return list(self.node("Split", turned, self._ints(*widths), axis=3, outputs=2))

        start, end = by_heads(
            self.linear(f"{layer}.q_proj", x, hidden, heads * (part + HEAD_SIZE)), [part, HEAD_SIZE]
        )
        queries = self.op("Concat", start, self._rotated(end), axis=3)
        packed = self.op(
            "Unsqueeze", self.linear(f"{layer}.kv_a_proj", x, hidden, self.LATENT + HEAD_SIZE), self._ints(1)
        )
        new, rotary = self.node("Split", packed, self._ints(self.LATENT, HEAD_SIZE), axis=3, outputs=2)
        latents = self._cached(f"{layer}.key", _Layers.norm(self, new), self.LATENT)
        shared = self._cached(f"{layer}.value", self._rotated(rotary))
        start, values = by_heads(
            self.linear(f"{layer}.kv_b_proj", latents, self.LATENT, heads * 2 * part), [part] * 2
        )
        rows = self.op("Shape", values, end=3)
        keys = self.op("ConstantOfShape", self.op("Concat", rows, self._ints(part + HEAD_SIZE), axis=0))
        keys = self._assigned(keys, range(part), start)
        keys = self._assigned(
            keys, range(part, part + HEAD_SIZE), self.op("Expand", shared, self._ints(1, heads, 1, 1))
        )
        return self._attended(layer, queries, keys, values, part + HEAD_SIZE, heads * part)

    def _assigned(self, whole: str, features: range, part: str) -> str:
        """`whole[..., features] = part`"""
        whole, part = (self.op("Transpose", x, perm=[3, 1, 2, 0]) for x in (whole, part))
        places = self.constant(np.array(features, np.int64)[:, None])
        return self.op("Transpose", self.op("ScatterND", whole, places, part), perm=[3, 1, 2, 0])

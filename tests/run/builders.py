"""Small models in chain and fused form, written out here so that `verify` is tested apart from `fuse`."""

import zlib

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper

from fuser.formats import DOMAIN, pack_bits
from fuser.kernels.tiled import TileLayout
from fuser.probing.model_builder import ModelBuilder, value_info

WIDTH, BLOCK, VOCABULARY = 64, 32, 50


class Layers(ModelBuilder):
    """Writes 4-bit products in one form. `faults` maps a layer to its fault."""

    def __init__(self, form="chain", accuracy="exact", dtype=np.float32, faults=None):
        super().__init__()
        self.form, self.accuracy, self.dtype, self.faults = form, accuracy, dtype, faults or {}

    def product(self, name, source, output, n=WIDTH):
        random = np.random.default_rng(zlib.crc32(name.encode()))
        codes = random.integers(0, 16, (n, WIDTH), dtype=np.uint8)
        scales = random.uniform(0.02, 0.04, (n, WIDTH // BLOCK)).astype(self.dtype)
        if self.faults.get(name) == "scale":
            scales[5, 1] *= 1.25
        if self.faults.get(name) == "last bit":  # no more than another order of summing would do
            scales = np.nextafter(scales, self.dtype(1))
        if self.form in ("chain", "qdq"):
            return self._chain(
                name, source, output, (codes.astype(np.int8) - 8).astype(ml_dtypes.int4), scales
            )
        b = pack_bits(codes, 4).reshape(n, -1, BLOCK // 2)
        if self.faults.get(name) == "nibbles":
            b = (b << 4) | (b >> 4)
        if self.form == "tiled":
            layout = TileLayout(WIDTH, 4, BLOCK, "none", "float32")
            op, stored = "TiledMatMulNBits", {"w": layout.pack(b, scales, None)}
            attributes = {**layout.attributes(), "N": [n], "accuracy": self.accuracy, "domain": DOMAIN}
        else:
            op, stored = "MatMulNBits", {"b": b, "scales": scales}
            attributes = {"K": WIDTH, "N": n, "bits": 4, "block_size": BLOCK, "domain": "com.microsoft"}
            attributes["accuracy_level"] = 4 if self.accuracy == "int8" else 0
        inputs = [self.constant(array, f"{name}.{part}") for part, array in stored.items()]
        return self.node(op, source, *inputs, outputs=[output], name=name, **attributes)

    def _chain(self, name, source, output, codes, scales):
        """onnxruntime fuses the qdq form at load. The Transpose of the chain form keeps it from that."""
        axis = 0 if self.form == "qdq" else 1
        arrays = (codes.T, scales.T) if self.form == "qdq" else (codes, scales)
        inputs = [self.constant(array, f"{name}.{part}") for part, array in zip("qs", arrays, strict=True)]
        weight = self.node(
            "DequantizeLinear", *inputs, outputs=[f"{name}.float"], axis=axis, block_size=BLOCK
        )
        if self.form == "chain":
            weight = self.node("Transpose", weight, outputs=[f"{name}.turned"])
        return self.node("MatMul", source, weight, outputs=[output], name=f"{name}.matmul")


def mlp(form="chain", *, activation="Tanh", **options):
    g = Layers(form, **options)
    g.product("first", g.declare(g.dtype, ["rows", WIDTH], "x"), "h1")
    g.product("second", g.node(activation, "h1", outputs=["a1"]), "h2")
    g.output(g.product("third", "h2", "logits"), g.dtype, ["rows", WIDTH])
    return g.model()


def decoder(form="chain", **options):
    """A merged decoder that fails to run unless its ids, positions, mask and cache make sense together."""
    g, random = Layers(form, **options), np.random.default_rng(0)
    ids = g.declare(np.int64, ["batch", "sequence"], "input_ids")
    mask = g.declare(np.int64, ["batch", "past + sequence"], "attention_mask")
    positions = g.declare(np.int64, ["batch", "sequence"], "position_ids")
    past = g.declare(np.float32, ["batch", 1, "past", WIDTH], "past_key_values.0.key")
    flag, one = g.declare(bool, [1], "use_cache_branch"), g.constant([1], "one")
    words, places = (random.standard_normal((rows, WIDTH), np.float32) for rows in (VOCABULARY, 200))

    def branch(name, *parts):
        body = Layers(form, **options)
        head = body.node("Unsqueeze", body.product(name, "hidden", "key"), one, outputs=["head"])
        body.output(body.node("Concat", *parts, head, outputs=[f"{name}.out"], axis=2), np.float32)
        g.constants |= body.constants
        return helper.make_graph(body.nodes, name, [], body.outputs)

    g.node("Add", g.node("Gather", words, ids), g.node("Gather", places, positions), outputs=["hidden"])
    branches = {"then_branch": branch("cached", past), "else_branch": branch("fresh")}
    present = g.node("If", flag, outputs=["present.0.key"], **branches)
    summed = g.node("Einsum", g.node("Cast", mask, to=TensorProto.FLOAT), present, equation="bt,bhtd->bhd")
    g.product("head.proj", g.node("Add", "hidden", summed, outputs=["mixed"]), "logits", VOCABULARY)
    g.output("logits", np.float32, ["batch", "sequence", VOCABULARY])
    g.output(present, np.float32, ["batch", 1, "total", WIDTH])
    return g.model()


def parsed(text):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]> test {text}'
    )


def needs_a_long_input():
    """No shape shows that it reads the thousandth column."""
    return parsed("(float[n, m] x) => (float[n] y) <int64 i = {999}> { y = Gather<axis=1>(x, i) }")


def saved(model, path, external=False):
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data", size_threshold=100)
    return path


def stale(model):
    model.graph.value_info.append(value_info("h1", np.int64, [3]))
    return model

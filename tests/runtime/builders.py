"""Small models in chain and fused form, written out here so that `verify` is tested apart from `fuse`."""

import zlib

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from onnx.helper import make_tensor_value_info as declare

from fuser.bitpack import pack_bits
from fuser.formats import DOMAIN
from fuser.formats.tiled import TileLayout

WIDTH, BLOCK, VOCABULARY = 64, 32, 50
FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


class Layers:
    """Makes 4-bit products in one form, and collects their weights. `faults` maps a layer to its fault."""

    def __init__(self, form="chain", accuracy="exact", dtype=np.float32, faults=None):
        self.form, self.accuracy, self.dtype, self.faults = form, accuracy, dtype, faults or {}
        self.weights = []

    def constant(self, name, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), name))
        return name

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
            inputs = [source, self.constant(f"{name}.w", layout.pack(b, scales, None))]
            attributes = {**layout.attributes(), "N": [n], "accuracy": self.accuracy}
            return [make_node("TiledMatMulNBits", inputs, [output], name, domain=DOMAIN, **attributes)]
        inputs = [source, self.constant(f"{name}.b", b), self.constant(f"{name}.scales", scales)]
        level = 4 if self.accuracy == "int8" else 0
        attributes = {"K": WIDTH, "N": n, "bits": 4, "block_size": BLOCK, "accuracy_level": level}
        return [make_node("MatMulNBits", inputs, [output], name, domain="com.microsoft", **attributes)]

    def _chain(self, name, source, output, codes, scales):
        """onnxruntime fuses the qdq form at load. The Transpose of the chain form keeps it from that."""
        axis = 0 if self.form == "qdq" else 1
        arrays = (codes.T, scales.T) if self.form == "qdq" else (codes, scales)
        inputs = [self.constant(f"{name}.{part}", array) for part, array in zip("qs", arrays, strict=True)]
        nodes = [make_node("DequantizeLinear", inputs, [f"{name}.float"], axis=axis, block_size=BLOCK)]
        if self.form == "chain":
            nodes.append(make_node("Transpose", [f"{name}.float"], [f"{name}.turned"]))
        return [*nodes, make_node("MatMul", [source, nodes[-1].output[0]], [output], f"{name}.matmul")]


def assemble(nodes, inputs, outputs, weights=()):
    opsets = [helper.make_opsetid(*opset) for opset in (("", 21), ("com.microsoft", 1), (DOMAIN, 1))]
    graph = helper.make_graph(nodes, "test", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def mlp(form="chain", *, activation="Tanh", **options):
    layers = Layers(form, **options)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(layers.dtype))
    nodes = [
        *layers.product("first", "x", "h1"),
        make_node(activation, ["h1"], ["a1"]),
        *layers.product("second", "a1", "h2"),
        *layers.product("third", "h2", "logits"),
    ]
    x, logits = (declare(name, element, ["rows", WIDTH]) for name in ("x", "logits"))
    return assemble(nodes, [x], [logits], layers.weights)


def decoder(form="chain", **options):
    """A merged decoder that fails to run unless its ids, positions, mask and cache make sense together."""
    layers = Layers(form, **options)
    random = np.random.default_rng(0)
    one = layers.constant("one", [1])
    tables = [
        layers.constant(name, random.standard_normal((rows, WIDTH), np.float32))
        for name, rows in (("words", VOCABULARY), ("places", 200))
    ]

    def branch(name, parts):
        nodes = [
            *layers.product(name, "hidden", "key"),
            make_node("Unsqueeze", ["key", one], ["head"]),
            make_node("Concat", [*parts, "head"], [f"{name}.out"], axis=2),
        ]
        return helper.make_graph(nodes, name, [], [declare(f"{name}.out", FLOAT, None)])

    nodes = [
        make_node("Gather", [tables[0], "input_ids"], ["word"]),
        make_node("Gather", [tables[1], "position_ids"], ["place"]),
        make_node("Add", ["word", "place"], ["hidden"]),
        make_node(
            "If",
            ["use_cache_branch"],
            ["present.0.key"],
            then_branch=branch("cached", ["past_key_values.0.key"]),
            else_branch=branch("fresh", []),
        ),
        make_node("Cast", ["attention_mask"], ["weights"], to=FLOAT),
        make_node("Einsum", ["weights", "present.0.key"], ["summed"], equation="bt,bhtd->bhd"),
        make_node("Add", ["hidden", "summed"], ["mixed"]),
        *layers.product("head.proj", "mixed", "logits", VOCABULARY),
    ]
    inputs = [
        declare("input_ids", INT64, ["batch", "sequence"]),
        declare("attention_mask", INT64, ["batch", "past + sequence"]),
        declare("position_ids", INT64, ["batch", "sequence"]),
        declare("past_key_values.0.key", FLOAT, ["batch", 1, "past", WIDTH]),
        declare("use_cache_branch", TensorProto.BOOL, [1]),
    ]
    outputs = [
        declare("logits", FLOAT, ["batch", "sequence", VOCABULARY]),
        declare("present.0.key", FLOAT, ["batch", 1, "total", WIDTH]),
    ]
    return assemble(nodes, inputs, outputs, layers.weights)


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
    model.graph.value_info.append(declare("h1", INT64, [3]))
    return model

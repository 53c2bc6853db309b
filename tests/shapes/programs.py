"""Random programs that compute with sizes, written one step at a time so that they run on ordinary inputs."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper

from fuser.probing.model_builder import ModelBuilder
from tests.running import session

INPUTS = {"x": ("b", "s", 4), "z": ("b", "s", 4), "past": ("b", "p", 4), "row": ("s",), "fixed": (2, 3, 4)}
ORDINARY = {"b": 2, "s": 3, "p": 5}
BIG = 2**63 - 1


def session_of(model):
    """With optimization off, or None if the model does not load."""
    try:
        return session(model)
    except Exception:
        return None


def results_of(loaded, feed):
    """None if the run fails."""
    quiet = ort.RunOptions()
    quiet.log_severity_level = 4
    try:
        return loaded.run(None, feed, quiet)
    except Exception:
        return None


def feed_of(random=None):
    """Ordinary, or with sizes of 0 and 1, and now and then another size under the same name."""
    named = ORDINARY if random is None else {name: random.choice([0, 1, 2, 3]) for name in ORDINARY}

    def size(dim):
        odd = random is not None and random.random() < 0.15
        return dim if isinstance(dim, int) else random.choice([0, 1, 1, 2]) if odd else named[dim]

    shapes = {name: [size(dim) for dim in dims] for name, dims in INPUTS.items()}
    feed = {name: np.arange(np.prod(dims), dtype=np.float32).reshape(dims) for name, dims in shapes.items()}
    return feed | {"flag": np.array(random is not None and random.random() < 0.3)}


class Program(ModelBuilder):
    def __init__(self, random, steps):
        super().__init__()
        self.random = random
        for name, dims in INPUTS.items():
            self.declare(np.float32, dims, name)
        self.declare(bool, [], "flag")
        self.shapes = {name: x.shape for name, x in feed_of().items() if name in INPUTS}
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        while len(self.shapes) < len(INPUTS) + steps:
            before, stored = len(self.nodes), dict(self.constants)
            try:
                value = random.choice([*kinds, *[self.step_reshape] * 4])(self.tensor())
            except IndexError:  # The tensor has no axis.
                value = None
            loaded = value and session_of(self.model(value))
            if (found := loaded and results_of(loaded, feed_of())) and found[0].size <= 1000:
                self.shapes[value] = found[0].shape
            else:
                self.nodes, self.constants = self.nodes[:before], stored

    def finished(self):
        """It gives the shape and the contents of each step's result. A Neg lets the node before it fold."""
        made = list(self.shapes)[len(INPUTS) :]
        return self.model(*[self.op("Neg", y) for x in made for y in (self.op("Shape", x), x)])

    def name(self):
        return self.new_name("value")

    def op(self, op, *inputs, **attributes):
        self.node(op, *inputs, **attributes)
        return self.random.choice(self.nodes[-1].output)

    def body(self, inputs, write):
        outer, self.nodes = self.nodes, []
        try:
            outputs = [onnx.ValueInfoProto(name=self.op("Identity", y)) for y in write()]
            return helper.make_graph(self.nodes, self.name(), inputs, outputs)
        finally:
            self.nodes = outer

    def pick(self, *choices):
        return self.random.choice(choices)

    def tensor(self):
        return self.pick(*self.shapes, *list(self.shapes)[-2:] * 2)

    def axis(self, x):
        return self.pick(*range(len(self.shapes[x])))

    def read(self, x, axis):
        return self.op("Gather", self.op("Shape", x), [axis])

    def size(self, wanted):
        """A size that is `wanted` on ordinary inputs: a constant, any axis that long, or a product."""
        axes = [(x, i) for x, dims in self.shapes.items() for i, size in enumerate(dims) if size == wanted]
        factors = [n for n in (2, 3, 5) if wanted % n == 0 and wanted > n]
        if axes and self.random.random() < 0.7:
            return self.read(*self.pick(*axes))
        if factors and self.random.random() < 0.6:
            factor = self.pick(*factors)
            return self.op("Mul", self.size(factor), self.size(wanted // factor))
        return self.constant([wanted])

    def number(self):
        """Any small number, computed from sizes."""
        a, b = (self.size(self.pick(1, 2, 3, 4, 5)) for _ in range(2))
        op = self.pick("Add", "Sub", "Min", "Max", "Div", "Mod", "Neg", "Abs", "Sign", "Where", "And", None)
        if op in ("Div", "Mod"):
            return self.op(op, self.pick(a, self.op("Sub", a, b)), [self.pick(2, 3)])
        if op in ("Neg", "Abs", "Sign"):
            return self.op(op, self.pick(a, self.op("Sub", a, b)))
        if op == "Where":
            return self.op(op, self.op(self.pick("Equal", "Less", "GreaterOrEqual"), a, b), a, [1])
        if op == "And":
            empty = self.op("Not", self.op("Equal", self.op("Sign", a), [1]))
            both = self.op(op, empty, self.op("Cast", self.op("Mod", b, [2]), to=TensorProto.BOOL))
            return self.op("Cast", both, to=TensorProto.INT64)
        return self.op(op, a, b) if op else a

    def step_reshape(self, x):
        dims, allowzero = list(self.shapes[x]), self.pick(0, 0, 1)
        for _ in range(self.pick(0, 1, 2)):
            at, how = self.pick(*range(len(dims))), self.pick("join", "split", "swap", "one")
            if how == "join":
                dims[at : at + 2] = [int(np.prod(dims[at : at + 2]))]
            elif how == "split" and dims[at] % 2 == 0:
                dims[at : at + 1] = [dims[at] // 2, 2]
            else:
                dims[at : at + 2] = dims[at : at + 2][::-1] if how == "swap" else [1, *dims[at : at + 2]]
        target = [self.size(size) for size in dims]
        # With allowzero, a -1 beside a 0 is invalid.
        for special in () if allowzero else self.pick((), (), (-1,), (0,), (0, -1)):
            target[self.pick(*range(len(dims)))] = [special]
        return self.op("Reshape", x, self.op("Concat", *target, axis=0), allowzero=allowzero)

    def step_broadcast(self, x):
        return self.op(self.pick("Add", "Sub", "Max"), x, self.tensor())

    def step_product(self, x):
        other = self.tensor()
        perm = [*range(len(self.shapes[other]))]
        return self.op("MatMul", x, self.op("Transpose", other, perm=[*perm[:-2], perm[-1], perm[-2]]))

    def step_concat(self, x):
        # An empty operand with other sizes leaves a part of the result unwritten, so only zeros are kept.
        joined = self.op("Concat", x, *(self.tensor() for _ in range(self.pick(1, 2))), axis=self.axis(x))
        return self.op("ConstantOfShape", self.op("Shape", joined))

    def step_expand(self, x):
        dims = [self.pick(1, self.pick(2, 3) if size == 1 else size) for size in (1, *self.shapes[x])]
        target = [self.size(size) for size in dims[self.pick(0, 1) :]]
        return self.op("Expand", x, self.op("Concat", *target, axis=0))

    def step_tile(self, x):
        times = [self.size(self.pick(1, 1, 2)) for _ in self.shapes[x]]
        return self.op("Tile", x, self.op("Concat", *times, axis=0))

    def step_slice(self, x):
        start, end = (self.pick(self.number(), [self.pick(0, 1, 2, -1, -2, BIG, -BIG)]) for _ in range(2))
        return self.op("Slice", x, start, end, [self.axis(x)], [self.pick(1, 1, 1, 2, -1)])

    def step_split(self, x):
        return self.op("Split", x, axis=self.axis(x), num_outputs=2, outputs=2)

    def step_pad(self, x):
        pads = self.op("Concat", self.size(self.pick(1, 2)), [self.pick(0, 1, -1)], axis=0)
        return self.op("Pad", x, pads, "", [self.axis(x)])

    def step_move(self, x):
        op = self.pick("Transpose", "Flatten", "Squeeze", "Unsqueeze", "Gather", "ReduceSum")
        if op in ("Transpose", "Flatten") or self.random.random() < 0.1:
            return self.op(op, x)
        return (
            self.op(op, x, self.pick(0, [0]), axis=self.axis(x))
            if op == "Gather"
            else self.op(op, x, [self.axis(x)])
        )

    def step_range(self, x):
        start, limit = (self.op("Squeeze", self.number()) for _ in range(2))
        return self.op("Cast", self.op("Range", start, limit, self.pick(1, 2, -1)), to=TensorProto.FLOAT)

    def step_window(self, x):
        op, width = self.pick("MaxPool", "AveragePool", "LpPool", "Conv", "ConvTranspose"), self.pick(1, 2, 3)
        attributes = {"strides": [self.pick(1, 2, 3)], "dilations": [self.pick(1, 1, 2)]}
        attributes |= self.pick(
            {"auto_pad": self.pick("VALID", "SAME_UPPER", "SAME_LOWER")},
            {"pads": [self.pick(0, 1), self.pick(0, 1)]},
        )
        x = self.op("Transpose", x, perm=self.pick([0, 1, 2], [0, 2, 1]))
        if op.startswith("Conv"):
            x = self.op(op, self.op("ReduceSum", x, [1]), np.ones((1, 1, width), np.float32), **attributes)
        else:
            x = self.op(op, x, kernel_shape=[width], ceil_mode=self.pick(0, 1), **attributes)
        return self.op("ConstantOfShape", self.op("Shape", x))

    def step_resize(self, x):
        scale = np.array([self.pick(0.5, 0.7, 1.4, 2, 5 / 3)], np.float32)
        how = self.pick([scale], ["", self.size(self.pick(2, 3))])
        return self.op(
            "ConstantOfShape", self.op("Shape", self.op("Resize", x, "", *how, axes=[self.axis(x)]))
        )

    def step_branch(self, x):
        axis, other = self.axis(x), self.tensor()
        is_one = self.op("Equal", self.read(x, axis), [1])
        rare = self.pick(
            lambda: [self.op("Squeeze", x, [axis])],
            lambda: [self.op("Add", x, other)],
            lambda: [self.op("Reshape", x, [-1, 5])],
            lambda: [self.op("Expand", x, self.read(x, 3))],
        )
        then, otherwise = self.body([], rare), self.body([], lambda: [x])
        return self.op("If", self.pick(is_one, "flag"), then_branch=then, else_branch=otherwise)

    def step_loop(self, x):
        """The body declares the sizes of the first turn, whether or not they last."""
        turn, go, carried, axis, other = self.name(), self.name(), self.name(), self.axis(x), self.tensor()
        inputs = [
            helper.make_tensor_value_info(turn, TensorProto.INT64, []),
            helper.make_tensor_value_info(go, TensorProto.BOOL, []),
            helper.make_tensor_value_info(carried, TensorProto.FLOAT, self.pick(None, self.shapes[x])),
        ]
        change = self.pick(
            lambda: self.op("Concat", carried, carried, axis=axis),
            lambda: self.op("Add", carried, other),
            lambda: self.op("Transpose", carried),
            lambda: self.op("Neg", carried),
        )

        def write():
            count = self.op("Cast", self.op("Size", carried), to=TensorProto.FLOAT)
            # The stack of no turns has whatever shape the runtime could infer, so that must not be computed.
            return [go, self.op("Add", change(), count), self.pick(count, *INPUTS)]

        turns = self.op("Squeeze", self.size(self.pick(1, 2, 3)))
        return self.op("Loop", turns, True, x, body=self.body(inputs, write), outputs=2)

"""Estimates the time of a run on a CPU, under options that may not have been given.

The unit is the time in which a float32 MatMul of one row reads one element of its weight from memory. A
low-bit product takes its profile's share of that. benchmarks/estimates.py sets the results beside
measurements.
"""

from dataclasses import dataclass, replace

from fuser.formats import BITS
from fuser.passes.accounting.workload import Product, Workload
from fuser.passes.findings import Folded
from fuser.targets import Form, Profile
from fuser.weights.costs import beats_float, cost_of_many_rows, with_width

# These follow from the race in docs/benchmarks.md.
_NODE = 25_000
"""What onnxruntime spends on a node between two large products, which have emptied the processor's cache."""
_NODES_SAVED = 16
"""For each attention, by the operators of `fuser`."""
_ROW = 0.07
"""Each row of a float32 product of many, which arithmetic limits."""
_BESIDE_PRODUCTS = {True: 0.1, False: 0.2}
"""Attention, norms and activations on many rows, over the float32 products. True is for our operators."""
_CACHE_READ = {True: 1.0, False: 3.7}
_CACHE_COPY = 0.9
_HALF_CACHE = 0.65


@dataclass(frozen=True)
class Setup:
    """The options of a run that bear on its result's speed."""

    profile: Profile
    accuracy: str | None
    quantize: str | None = None
    freeze: bool = False
    shared_cache: bool = False
    half_cache: bool = False
    last_logits: bool = False


@dataclass(frozen=True)
class Run:
    name: str
    tokens: int = 1
    depth: int = 0


@dataclass(frozen=True)
class Estimator:
    """`written` is the setup under which the workload came about."""

    work: Workload
    written: Setup

    def time(self, setup: Setup, run: Run) -> float:
        saved = _NODES_SAVED * self.work.attentions * (setup.profile.tiled and not self.written.profile.tiled)
        return self.bulk(setup, run) + _NODE * max(self.work.nodes - saved, len(self.work.products))

    def bulk(self, setup: Setup, run: Run) -> float:
        """The part of the time that grows with the model's width."""
        total, ours = 0.0, setup.profile.tiled
        head = max(
            (each for each in self.work.products if each.columns == self.work.vocabulary),
            key=lambda each: each.elements,
            default=None,
        )
        # The layers of a model are alike, and so are their products.
        kernels = {product: self._kernel(product, setup) for product in set(self.work.products)}
        for product in self.work.products:
            cost, form = kernels[product]
            rows = 1 if setup.last_logits and product is head else max(product.rows, run.tokens)
            row = _ROW * (cost_of_many_rows(setup.profile, form) if form else 1)
            beside = _ROW * _BESIDE_PRODUCTS[ours] * (self.work.attentions > 0)
            total += product.elements * (max(cost, rows * row) + rows * beside)
        if cache := self.work.cache:
            each = _CACHE_READ[ours] + _CACHE_COPY * (not setup.shared_cache)
            total += cache.elements * run.depth * each * (_HALF_CACHE if setup.half_cache else 1)
        return total

    def _kernel(self, product: Product, setup: Setup) -> tuple[float, Form | None]:
        """The cost at one row, and the form if the product is low-bit."""
        if kernel := product.kernel:
            accuracy = kernel.form.accuracy if kernel.only_exact else setup.accuracy or kernel.form.accuracy
            wanted = replace(kernel.form, bits=kernel.bits, accuracy=accuracy)
            same = setup.profile is self.written.profile and setup.accuracy == self.written.accuracy
            return (not same and _cheapest(wanted, setup.profile)) or (product.cost, kernel.form)
        if product.codebook and setup.profile.tiled:
            return _cheapest(product.codebook, setup.profile) or (product.cost, None)
        if product.folded and (found := recovery(product.folded, setup)):
            return found
        form = product.quantizable if setup.quantize else None
        if form and setup.quantize == "int8":
            form = replace(form, bits=8, zero_point="none")
        if form := form or (product.overridable if setup.freeze else None):
            form = replace(form, accuracy=setup.accuracy or "exact")
        return (form and _cheapest(form, setup.profile)) or (product.cost, None)


def recovery(folded: Folded, setup: Setup) -> tuple[float, Form] | None:
    """The cost at one row and the form, if the matrix would be recovered under that setup."""
    wanted = replace(folded.form, bits=folded.bits, accuracy=setup.accuracy or "exact")
    if (found := _cheapest(wanted, setup.profile)) is None:
        return None
    cost, form = found[0] * folded.padding, found[1]
    columns = folded.padding * (2 if form.bits < folded.bits else 1)
    return (cost, form) if setup.quantize or beats_float(setup.profile, form, cost, columns) else None


def _cheapest(wanted: Form, profile: Profile) -> tuple[float, Form] | None:
    """Of the forms that lossless moves reach: wider codes, two planes, integer zero points, float32."""
    block = wanted.block_size if wanted.block_size in profile.block_sizes else 32
    plain = replace(wanted, block_size=block, g_idx=False)
    widths = [(bits, 1) for bits in BITS if bits >= wanted.bits] + [(4, 2)] * (wanted.bits == 8)
    forms = [
        (replace(plain, bits=bits, zero_point=zero_point, dtype=dtype), planes)
        for bits, planes in widths
        for zero_point in dict.fromkeys((wanted.zero_point, "packed") if planes == 1 else ("packed",))
        for dtype in dict.fromkeys((wanted.dtype, "float32"))
    ]
    allowed = [(profile.cost(form) * planes, form) for form, planes in forms if not profile.rejects(form)]
    return min(allowed, key=lambda found: with_width(found[0], found[1].bits, wanted.bits), default=None)

"""Spellings of rotary embedding, on a tensor of four axes whose last holds the features."""

import numpy as np

POSITIONS = 64


class Tables:
    """cos and sin, with one entry for each pair of features or with each entry twice."""

    def __init__(self, positions, width, source, head_axis):
        self._positions, self._source, self._head_axis = positions, source, head_axis
        self._rates = 100.0 ** -(np.arange(0, width, 2) / width)
        self.width, self._made = width, {}

    def __call__(self, twice=None):
        if twice not in self._made:
            self._made[twice] = [
                self._table(op, twice).unsqueeze(0, self._head_axis) for op in ("Cos", "Sin")
            ]
        return self._made[twice]

    def _table(self, op, twice):
        g = self._positions.g
        if self._source == "computed":
            angles = self._positions.to("float32").unsqueeze(1) * self._rates
            if twice == "halves":
                angles = angles.join(-1, angles)
            elif twice:
                angles = angles.unsqueeze(2).expand(1, 1, 2).reshape(0, -1)
            return g.op(op, angles).to(g.dtype)
        rates = {None: self._rates, "halves": np.tile(self._rates, 2), "pairs": np.repeat(self._rates, 2)}[
            twice
        ]
        # Learned tables need not give both members of a pair the same angle.
        rates = g.noise(len(rates)) if self._source == "learned" else rates
        table = getattr(np, op.lower())(np.outer(np.arange(POSITIONS), rates))
        return g.constant(table).Gather(self._positions)


def _mixed(x, turned, tables):
    return x * tables[0] + turned * tables[1]


def _turned(a, b, tables):
    cos, sin = tables
    return a * cos - b * sin, a * sin + b * cos


def _woven(a, b):
    return a.unsqueeze(4).join(4, b.unsqueeze(4)).reshape(0, 0, 0, -1)


def _halves(x, t):
    return x.cut(-1, 0, t.width // 2), x.cut(-1, t.width // 2)


def _pairs(x):
    pairs = x.reshape(0, 0, 0, -1, 2)
    return pairs.take(4, 0), pairs.take(-1, 1)


def _rotate_half(x, t):
    a, b = _halves(x, t)
    return _mixed(x, (-b).join(-1, a), t("halves"))


def _multiplied_first(x, t):
    cos, sin = t("halves")
    a, b = _halves(x * sin, t)
    return x * cos + (-b).join(-1, a)


def _split(x, t):
    a, b = _turned(*x.split(3, t.width // 2, t.width // 2), t())
    return a.join(3, b)


def _stacked_halves(x, t):
    both = x.reshape(0, 0, 0, 2, -1)
    return _mixed(x, (both.take(3, 1) * -1.0).join(-1, both.take(3, 0)), t("halves"))


def _cut_tables(x, t):
    (a, b), (cos, sin) = _halves(x, t), (_halves(table, t) for table in t("halves"))
    return (a * cos[0] - b * sin[0]).join(-1, b * cos[1] + a * sin[1])


def _by_matrix(x, t):
    return _mixed(x, x @ np.kron([[0, 1], [-1, 0]], np.eye(t.width // 2)), t("halves"))


def _rolled(x, t):
    (a, b), (cos, sin) = _halves(x, t), t("halves")
    return _mixed(x, b.join(-1, a), [cos, sin * np.repeat([-1, 1], t.width // 2)])


def _complex(x, t):
    a, b = x.reshape(0, 0, 0, -1, 2).split(4, 1, 1)
    real, imaginary = _turned(a, b, [table.unsqueeze(4) for table in t()])
    return real.join(-1, imaginary).reshape(0, 0, 0, -1)


def _by_blocks(x, t):
    """Each pair times a matrix of two by two, as in Flux."""
    cos, sin = (table.unsqueeze(4) for table in t())
    blocks, pairs = cos.join(4, -sin, sin, cos).reshape(0, 0, 0, -1, 2, 2), x.reshape(0, 0, 0, -1, 1, 2)
    y = blocks.take(5, 0) * pairs.take(5, 0) + blocks.take(5, 1) * pairs.take(5, 1)
    return y.reshape(0, 0, 0, -1)


def _two_sections(x, t):
    """As for the rows and the columns of an image."""
    half, turned = t.width // 2, []
    cos, sin = (table.split(3, half // 2, half // 2) for table in t())
    for part, *tables in zip(x.split(3, half, half), cos, sin, strict=True):
        a, b = part.split(3, half // 2, half // 2)
        turned.append(_mixed(part, (-b).join(3, a), [table.join(3, table) for table in tables]))
    return turned[0].join(3, turned[1])


def _in_float32(x, t):
    tables = [table.to("float32") for table in t()]
    return _woven(*_turned(*_pairs(x.to("float32")), tables)).to(x.dtype)


ROTARIES = {
    "rotate_half": _rotate_half,
    "multiplied_first": _multiplied_first,
    "split": _split,
    "stacked_halves": _stacked_halves,
    "cut_tables": _cut_tables,
    "matrix": _by_matrix,
    "rolled": _rolled,
    "every_two": lambda x, t: _mixed(x, _woven(-x.cut(3, 1, step=2), x.cut(3, 0, step=2)), t("pairs")),
    "pairs": lambda x, t: _woven(*_turned(*_pairs(x), t())),
    "complex": _complex,
    "blocks": _by_blocks,
    "gathered": lambda x, t: _mixed(
        x, x.take(3, np.arange(t.width) ^ 1) * np.tile([-1, 1], t.width // 2), t("pairs")
    ),
    "float32": _in_float32,
    "two_sections": _two_sections,
    "pairs_to_halves": lambda x, t: x.g.op("Concat", *_turned(*_pairs(x), t()), axis=-1),
    "sorted_first": lambda x, t: _rotate_half(
        x.reshape(0, 0, 0, -1, 2).permute(0, 1, 2, 4, 3).reshape(0, 0, 0, -1), t
    ),
}
LOOK_ALIKES = {
    "unsigned": lambda x, t: _mixed(x, x.g.op("Concat", *_halves(x, t)[::-1], axis=-1), t("halves")),
    "backwards": lambda x, t: _mixed(x, _halves(x, t)[1].join(-1, -_halves(x, t)[0]), t("halves")),
    "shifted": lambda x, t: _mixed(x, (-x.cut(3, 1)).join(3, x.cut(3, 0, 1)), t("halves")),
    "reversed": lambda x, t: _mixed(x, x.cut(3, -1, -(2**62), -1), t("halves")),
    "tables_for_pairs": lambda x, t: _mixed(x, (-_halves(x, t)[1]).join(-1, _halves(x, t)[0]), t("pairs")),
    "halves_to_pairs": lambda x, t: _woven(*_turned(*_halves(x, t), t())),
}
CHOICES = {
    "rotary": [*ROTARIES, "none"],
    "tables": ["computed", "stored", "learned"],
    "rotated": ["whole", "start", "end"],
}


def rotary(x, tables, size, spelling):
    turn = (ROTARIES | LOOK_ALIKES)[spelling.rotary]
    if spelling.rotated == "whole":
        return turn(x, tables)
    if spelling.rotated == "start":
        return turn(x.cut(3, 0, tables.width), tables).join(3, x.cut(3, tables.width))
    kept, turned = x.split(3, size - tables.width, tables.width)
    return kept.join(3, turn(turned, tables))

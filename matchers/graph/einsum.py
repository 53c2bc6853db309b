"""Reads an Einsum's equation."""

from collections.abc import Sequence

Term = list[str]
"""One label for each axis."""


def parse_einsum(equation: str, ranks: Sequence[int]) -> tuple[list[Term], Term]:
    """The operands' labels and the output's. Each axis under "..." gets a label of its own."""
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    spare = [rank - len(term) + 1 if "." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        right = "".join(sorted(x for x in set(left) - {","} if x == "." or left.count(x) == 1))

    def labels(term: str, count: int) -> Term:
        dots = [f".{place}" for place in reversed(range(count))]
        return [label for letter in term for label in (dots if letter == "." else [letter])]

    return [labels(*pair) for pair in zip(terms, spare, strict=True)], labels(right, max(spare))

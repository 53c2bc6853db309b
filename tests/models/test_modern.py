"""Recent architectures, from three exporters. test_corpus.py compares their results with the originals'."""

import json
import re

import pytest

import fuser
from tests.models.exports import statuses
from tests.models.test_corpus import SHARED


def entry(path):
    return json.loads((path.parent / "manifest.json").read_text())[path.name]


MODERN = [x for x in SHARED if x.parent.name == "modern"]
RECURRENT = [x for x in MODERN if {"delta", "mamba"} & set(entry(x).get("mixers", ()))]


@pytest.mark.slow
@pytest.mark.parametrize("path", MODERN, ids=lambda x: x.stem)
def test_every_attention_is_fused(path):
    count = entry(path)["attentions"]
    found = statuses(fuser.explain(path, target="fuser"), "attention")
    assert found["fused"] + found["rewritten"] == found.total() == count


@pytest.mark.slow
@pytest.mark.parametrize("path", RECURRENT, ids=lambda x: x.stem)
def test_only_our_operator_reads_a_recurrent_state(path):
    result = fuser.fuse(path, target="fuser")
    layers = [layer for layer in result.report.layers if layer.kind == "recurrence"]
    states = {x.name for x in result.model.graph.input if re.search("recurrent|ssm", x.name)}
    assert len(layers) == len(states) > 0
    if entry(path).get("chunked"):
        assert {layer.reason.code for layer in layers} == {"chunked"}
    else:
        readers = {node.op_type for node in result.model.graph.node if states & set(node.input)}
        assert readers - {"Shape"} == {"Recurrence"}

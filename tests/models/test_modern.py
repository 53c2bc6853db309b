"""Recent architectures, from three exporters. test_corpus.py compares their results with the originals'."""

import json

import pytest

import fuser
from tests.models.exports import statuses
from tests.models.test_corpus import SHARED


@pytest.mark.slow
@pytest.mark.parametrize("path", [x for x in SHARED if x.parent.name == "modern"], ids=lambda x: x.stem)
def test_every_attention_is_fused(path):
    count = json.loads((path.parent / "manifest.json").read_text())[path.name]["attentions"]
    found = statuses(fuser.explain(path, target="fuser"), "attention")
    assert found["fused"] + found["rewritten"] == found.total() == count

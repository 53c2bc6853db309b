"""What the pipeline promises to a pass."""

from dataclasses import FrozenInstanceError
from types import SimpleNamespace

import pytest

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.pipeline import apply


def noting(word, changed=False):
    class Noting(Pass):
        group = word

        def run(self, model):
            return PassResult(changed, [f"{word} after {len(self.earlier.notes)}"])

    return Noting


def test_a_pass_sees_the_earlier_results_and_runs_again_only_after_a_change():
    look, change, skipped = noting("look"), noting("change", changed=True), noting("skipped")
    job = SimpleNamespace(skip={"skipped"})
    done = apply([look, look, skipped, change, change, look], None, job, PassResult())
    assert done.changed
    assert done.notes == ("look after 0", "change after 1", "look after 2")


def test_a_result_cannot_be_changed():
    notes, replaced = ["one"], {"a": "b"}
    result = PassResult(notes=notes, replaced_by=replaced)
    notes.clear()
    replaced.clear()
    assert (result.notes, result.replaced_by) == (("one",), {"a": "b"})
    with pytest.raises(TypeError):
        result.replaced_by["b"] = "c"
    with pytest.raises(FrozenInstanceError):
        result.changed = True


def test_a_node_is_followed_through_the_results_of_several_passes():
    first = PassResult(replaced_by={"a": "b"}, merged={"a": "joined"})
    both = first.then(PassResult(replaced_by={"b": "c", "c": "d"}, merged={"c": "combined"}))
    assert both.follow("a") == ("d", ["joined", "combined"])
    assert first.follow("a") == ("b", ["joined"])

"""The passes that take nodes away around the low-bit products, once the weights are fused."""

import onnx_ir as ir

from fuser.contracts.outcomes import PassResult
from fuser.contracts.passes import Pass
from fuser.graph.editing import Editor, remove_dead
from fuser.registry import infer_shapes, is_product
from matchers.graph.constants import constant_tensor, stored_tensor
from matchers.graph.dag import Dag, sole_reader
from matchers.graph.ops import MEASURES, op_of, operands
from matchers.graph.scopes import all_nodes
from matchers.lazy.cone import constant_array

_READERS = MEASURES | {"CastLike"}
# Memory follows the largest tensor, so joining stops here. Layers this large gain nothing by it.
_LARGEST_JOINT_BYTES = 128 << 20


class ReleaseChains(Pass):
    """Lets go of the chains that were fused, where something still reads their type or their shape.

    CastLike(x, chain)  ->  Cast(x)        Shape(chain), Size(chain)  ->  Constant
    """

    def run(self, model: ir.Model) -> PassResult:
        if not any(outcome.gives for outcome in self.earlier.weights):
            return PassResult()
        readers = [node for node in all_nodes(model) if op_of(node) in _READERS]
        if not readers:
            return PassResult()
        dag, editor = Dag(model, infer_shapes(model).types), Editor(model)
        readers = [node for node in readers if _reads_a_chain(dag, node)]
        # All is read before anything is written, since the DAG describes the model as it was.
        results = {
            node: constant_array(dag, node.outputs[0], most=64) for node in readers if len(node.inputs) == 1
        }
        types = {
            node: dag.dtype(node.inputs[1]) for node in readers if node not in results and node.inputs[1]
        }
        for node in readers:
            patch = editor.at(node)
            if (dtype := types.get(node)) is not None:
                new = patch.node("Cast", [node.inputs[0]], {**node.attributes, "to": int(dtype)})
                patch.inherit(new)
                patch.replace(node.outputs[0], new.outputs[0])
            elif (array := results.get(node)) is not None:
                patch.replace(node.outputs[0], patch.op("Constant", value=ir.tensor(array)))
        remove_dead(readers)
        return PassResult(bool(readers))


def _reads_a_chain(dag: Dag, node: ir.Node) -> bool:
    data, read = node.inputs[0], node.inputs[-1]
    if data is None or read is None or not dag.is_stored(read):
        return False
    if node.op_type == "CastLike":
        return read.producer() is not None and not dag.is_stored(data)
    # What has no other reader is only stored or computed for its shape.
    return stored_tensor(read) is None or all(reader.op_type in _READERS for reader in read.consumers())


class UnflattenProducts(Pass):
    """A low-bit product takes any rank, so it needs no Reshapes around it as a Gemm did.

    [B, S, K] -> Reshape [B * S, K] -> product -> Reshape [B, S, N]     becomes     [B, S, K] -> product
    """

    group = "shapes"

    def run(self, model: ir.Model) -> PassResult:
        found = []
        for node in filter(is_product, all_nodes(model)):
            before, after = operands(node)[0].producer(), sole_reader(node.outputs[0])
            if before and after and len(node.outputs) == 1 and op_of(before) == op_of(after) == "Reshape":
                found.append((before, node, after))
        if not found:
            return PassResult()
        shapes, editor, dropped = infer_shapes(model), Editor(model), []
        dims = [
            [shapes.fact(x).dims for x in (a.inputs[0], a.outputs[0], b.outputs[0], c.outputs[0])]
            for a, b, c in found
        ]
        for (before, node, after), (x, flat, product, y) in zip(found, dims, strict=True):
            # A Reshape between two products can go with only one of them.
            if not before.outputs[0].uses():
                continue
            if x and flat and product and x[-1] == flat[-1] and y == (*x[:-1], product[-1]):
                node.replace_input_with(0, before.inputs[0])
                editor.at(after).replace(after.outputs[0], node.outputs[0])
                dropped += [before, after]
        remove_dead(dropped)
        return PassResult(bool(dropped))


class JoinProducts(Pass):
    """Joins the products of one activation (Q/K/V, gate/up) into one.

    They then share one quantization of the activations, and one round of waking the threads.
    """

    def run(self, model: ir.Model) -> PassResult:
        backend, editor, joined = self.job.backend.layers, Editor(model), {}
        places = {node: place for place, node in enumerate(all_nodes(model))}
        for family in backend.families(model):
            tensors = [[constant_tensor(x) if x else None for x in node.inputs[1:]] for node in family]
            if len(family) < 2 or sum(x.nbytes for own in tensors for x in own if x) > _LARGEST_JOINT_BYTES:
                continue
            patch = editor.at(min(family, key=places.__getitem__))
            joint, results = backend.join(patch, self.job.spool, family, tensors)
            patch.inherit(joint)
            for old, new in zip((y for node in family for y in node.outputs), results, strict=True):
                patch.replace(old, new)
            joined.update(dict.fromkeys(family, joint))
        remove_dead(joined)
        merged = dict.fromkeys(joined, "merged with the products that share its input")
        return PassResult(bool(joined), replaced_by=joined, merged=merged)

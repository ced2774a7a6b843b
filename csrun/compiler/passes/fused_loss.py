"""Fuses a cross-entropy loss and its gradient into one pass over the logits.

This needs the gradient of each row's loss to be known before the forward pass, as it is for any weighted sum.
"""

from dataclasses import replace

from csrun.compiler.ir.graph import Graph, Op, Phase, setup_first
from csrun.runtime.ops import basic


def fuse_cross_entropy(graph: Graph) -> Graph:
    for op in [op for op in graph.ops if op.name == "_log_softmax_backward_data" and op.is_static]:
        graph = _fuse(graph, op) or graph
    return graph


def _fuse(graph: Graph, softmax_backward: Op) -> Graph | None:
    """Replace log_softmax, nll_loss and their two backward ops with one op. Return None if that is unsafe."""
    producers, readers = graph.producers(), graph.readers()
    softmax = producers.get(softmax_backward.args["output"].buffer)
    nll_backward = producers.get(softmax_backward.args["grad_output"].buffer)
    if not softmax or softmax.name != "_log_softmax":
        return None
    if not nll_backward or nll_backward.name != "nll_loss_backward":
        return None
    others = [op for op in readers[softmax.result] if op not in (softmax_backward, nll_backward)]
    if len(others) != 1 or not (nll := others[0]) or nll.name != "nll_loss_forward":
        return None
    replaced = (softmax, nll, nll_backward, softmax_backward)
    logits, log_probs, grad = softmax.args["self"], softmax.result.whole, nll_backward.args["grad_output"]
    is_plain = (
        logits.rank == 2
        and softmax.args["dim"] in (1, -1)
        and all(not op.args["weight"] and not op.args["reduction"] for op in (nll, nll_backward))
        and nll.args["self"] == nll_backward.args["self"] == log_probs
        and nll.args["target"] == nll_backward.args["target"]
        and softmax_backward.args["grad_output"] == nll_backward.result.whole
    )
    is_only_use = readers[nll_backward.result] == [softmax_backward] and nll.results[1] not in readers
    grad_is_known = grad.buffer not in producers or producers[grad.buffer].phase is Phase.SETUP
    in_one_region = len({op.region for op in replaced}) == 1 and nll.phase is Phase.FORWARD
    if not (is_plain and is_only_use and grad_is_known and in_one_region):
        return None
    target, ignored = nll.args["target"], nll.args["ignore_index"]
    args = {"logits": logits, "target": target, "grad": grad, "ignored": ignored}
    fused = replace(nll, target=basic.cross_entropy, args=args, results=(nll.result, softmax_backward.result))
    ops = [fused if op is nll else op for op in graph.ops if op is nll or op not in replaced]
    # The setup ops move to the front, because `grad` is now read during the forward pass.
    return replace(graph, ops=setup_first(ops))

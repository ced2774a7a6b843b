"""Takes a cross-entropy and its gradient in one pass over the logits.

That is possible where the gradient of each row's loss is known beforehand, as it is for any weighted sum.
"""

from dataclasses import replace

from csrun.compiler.ir.graph import Graph, Op, Phase
from csrun.runtime.ops import basic


def fuse_cross_entropy(graph: Graph) -> Graph:
    for op in [op for op in graph.ops if op.name == "_log_softmax_backward_data" and op.is_static]:
        graph = _fuse(graph, op) or graph
    return graph


def _fuse(graph: Graph, softmax_back: Op) -> Graph | None:
    makers, readers = graph.makers(), graph.readers()
    softmax, pick_back = (makers.get(softmax_back.args[name].buffer) for name in ("output", "grad_output"))
    if (
        not softmax
        or not pick_back
        or (softmax.name, pick_back.name) != ("_log_softmax", "nll_loss_backward")
    ):
        return None
    others = [op for op in readers[softmax.result] if op not in (softmax_back, pick_back)]
    if len(others) != 1 or not (pick := others[0]) or pick.name != "nll_loss_forward":
        return None
    four = (softmax, pick, pick_back, softmax_back)
    logits, scores, grad = softmax.args["self"], softmax.result.whole, pick_back.args["grad_output"]
    is_plain = (
        logits.rank == 2
        and softmax.args["dim"] in (1, -1)
        and all(not op.args["weight"] and not op.args["reduction"] for op in (pick, pick_back))
        and pick.args["self"] == pick_back.args["self"] == scores
        and pick.args["target"] == pick_back.args["target"]
        and softmax_back.args["grad_output"] == pick_back.result.whole
    )
    is_alone = readers[pick_back.result] == [softmax_back] and pick.results[1] not in readers
    is_known = grad.buffer not in makers or makers[grad.buffer].phase is Phase.SETUP
    is_together = len({op.region for op in four}) == 1 and pick.phase is Phase.FORWARD
    if not (is_plain and is_alone and is_known and is_together):
        return None
    args = {
        "logits": logits,
        "target": pick.args["target"],
        "grad": grad,
        "ignored": pick.args["ignore_index"],
    }
    fused = replace(pick, target=basic.cross_entropy, args=args, results=(pick.result, softmax_back.result))
    ops = [fused if op is pick else op for op in graph.ops if op is pick or op not in four]
    # The setup's ops go first, since `grad` is now read earlier.
    return replace(graph, ops=sorted(ops, key=lambda op: op.phase is not Phase.SETUP))

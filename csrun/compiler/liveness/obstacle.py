"""Names the line of a model that makes it compute every token."""

import math
from collections import Counter
from collections.abc import Iterator

from torch import Tensor

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, InputKind, Op, Phase
from csrun.compiler.ir.op_costs import count_flops, match_kernel
from csrun.compiler.liveness.facts import HIDDEN, Facts
from csrun.compiler.liveness.hiding import find_scores

WORTH_TELLING = 0.25  # of the forward pass's matmuls
LOOKS_HIDDEN = -1000
HINT = "; only a boolean, -inf or finfo.min mask hides a key"


def find_obstacle(graph: Graph, facts: Facts, batch_size: int) -> str | None:
    forward = [op for op in graph.ops if op.phase is Phase.FORWARD]
    if not any(op.name == "embedding" or op.args.get("attn_mask") for op in forward):
        return None  # it has no tokens

    def is_dense(buffer: Buffer) -> bool:
        need = facts.needs.get(buffer)
        return need is not None and need.values is not False and need.distinct <= batch_size

    # An op that works token by token passes on the blame for its result. Any other takes it.
    blamed: dict[Buffer, Op] = {}
    flops: Counter[Op | None] = Counter()
    for op in reversed(forward):
        cause = blamed.get(op.result)
        if match_kernel(op) == "matmul":
            flops[cause] += int(count_flops(op))
        for view in op.operands:
            if is_dense(view.buffer) and _rows(view.buffer) * facts.parts > batch_size:
                blamed[view.buffer] = cause or blamed.get(view.buffer, op)
    causes = [(work, op) for op, work in flops.items() if op and work > WORTH_TELLING * flops.total()]
    if not causes:
        return None
    op = max(causes, key=lambda cause: cause[0])[1]
    name = "attention" if "attention" in op.name else op.name
    hint = HINT if name in ("attention", "bmm") else ""
    return f"`{name}` in {op.origin.layer} at {op.origin.place} needs every token{hint}"


def attention_biases(graph: Graph) -> Iterator[tuple[Op, View]]:
    """What is added to attention's scores and depends on the batch alone, with the op that adds it."""
    scores, from_weights = find_scores(graph), graph.from_weights()
    from_batch = graph.downstream_of(graph.inputs_of(InputKind.BATCH))
    for op in graph.ops:
        if op.result in from_weights and (op.result in scores or op.args.get("attn_mask")):
            for view in op.operands:
                is_bias = view.buffer in scores and view.dtype.is_floating_point and view.is_static
                if is_bias and view.buffer in from_batch and view.buffer not in from_weights:
                    yield op, view


def describe_weak_mask(op: Op, bias: Tensor) -> str | None:
    """If the bias looks meant to hide keys, yet is too near 0 to prove that it does."""
    if not len(weak := bias[(bias <= LOOKS_HIDDEN) & (bias.double() > HIDDEN)]):
        return None
    return f"the attention mask in {op.origin.layer} at {op.origin.place} is {weak[0]:g}{HINT}"


def _rows(buffer: Buffer) -> int:
    return math.prod(buffer.shape[:-1]) if len(buffer.shape) > 1 else buffer.size

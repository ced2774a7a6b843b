"""Names the line of a model that makes it compute every token."""

import math
from collections import Counter

from csrun.compiler.buffers import Buffer
from csrun.compiler.graph import Graph, Op, Phase
from csrun.compiler.kernels import count_flops, match_kernel
from csrun.compiler.liveness.facts import Facts

WORTH_TELLING = 0.25  # of the forward pass's matmuls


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
    hint = "; only a boolean, -inf or finfo.min mask hides a key" if name in ("attention", "bmm") else ""
    return f"`{name}` in {op.origin.layer} at {op.origin.place} needs every token{hint}"


def _rows(buffer: Buffer) -> int:
    return math.prod(buffer.shape[:-1]) if len(buffer.shape) > 1 else buffer.size

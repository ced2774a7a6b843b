"""Tells the user why no tokens are skipped, by naming the line of the model that needs them all."""

import math
from collections import Counter
from collections.abc import Iterator

from torch import Tensor

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, InputKind, Op, Phase
from csrun.compiler.ir.op_costs import count_flops, match_kernel
from csrun.compiler.liveness.attention_masks import find_scores
from csrun.compiler.liveness.state import MASKED_OUT, LivenessState

MIN_REPORTED_SHARE = 0.25  # of the forward pass's matmul FLOPs
LOOKS_MASKED_OUT = -1000
HINT = "; only a boolean, -inf or finfo.min mask hides a key"


def find_obstacle(graph: Graph, state: LivenessState, batch_size: int) -> str | None:
    """Describe the op that makes the most matmul work run on every token, if that work is significant."""
    forward = [op for op in graph.ops if op.phase is Phase.FORWARD]
    if not any(op.name == "embedding" or op.args.get("attn_mask") for op in forward):
        return None  # the model has no tokens

    def needs_every_token(buffer: Buffer) -> bool:
        need = state.needs.get(buffer)
        if need is None or need.values is False or need.num_values > batch_size:
            return False
        rows = math.prod(buffer.shape[:-1]) if len(buffer.shape) > 1 else buffer.size
        return rows * state.num_micro_batches > batch_size

    # An op that works token by token passes on the blame for its result. Any other takes it.
    blamed: dict[Buffer, Op] = {}
    flops: Counter[Op | None] = Counter()
    for op in reversed(forward):
        cause = blamed.get(op.result)
        if match_kernel(op) == "matmul":
            flops[cause] += int(count_flops(op))
        for view in op.operands:
            if needs_every_token(view.buffer):
                blamed[view.buffer] = cause or blamed.get(view.buffer, op)
    causes = [op for op, work in flops.most_common() if op and work > MIN_REPORTED_SHARE * flops.total()]
    if not causes:
        return None
    op = causes[0]
    name = "attention" if "attention" in op.name else op.name
    hint = HINT if name in ("attention", "bmm") else ""
    return f"`{name}` in {op.origin.layer} at {op.origin.place} needs every token{hint}"


def attention_biases(graph: Graph) -> Iterator[tuple[Op, View]]:
    """Yield each op that adds a bias to attention scores, with the bias, if it depends only on the batch."""
    scores, from_weights = find_scores(graph), graph.from_weights()
    from_batch = graph.downstream_of(graph.inputs_of(InputKind.BATCH))
    for op in graph.ops:
        if op.result in from_weights and (op.result in scores or op.args.get("attn_mask")):
            for view in op.operands:
                is_bias = view.buffer in scores and view.dtype.is_floating_point and view.is_static
                if is_bias and view.buffer in from_batch and view.buffer not in from_weights:
                    yield op, view


def describe_weak_mask(op: Op, bias: Tensor) -> str | None:
    """Describe a bias such as -10,000, which is meant to mask keys out but is too small to prove that."""
    weak = bias[(bias <= LOOKS_MASKED_OUT) & (bias.double() > MASKED_OUT)]
    if not len(weak):
        return None
    return f"the attention mask in {op.origin.layer} at {op.origin.place} is {weak[0]:g}{HINT}"

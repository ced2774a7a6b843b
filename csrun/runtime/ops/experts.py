"""The matmuls of a mixture-of-experts layer, on rows in any order. `experts[i]` is the expert of row i."""

from collections.abc import Iterator

import torch
from torch import Tensor


@torch.library.custom_op("csrun::expert_matmul", mutates_args=())
def expert_matmul(rows: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """Multiply each row by its expert's matrix."""
    result = rows.new_zeros(len(rows), weights.shape[2])
    for expert, chosen in _rows_by_expert(experts, len(weights)):
        result.index_copy_(0, chosen, rows.index_select(0, chosen) @ weights[expert])
    return result


@torch.library.custom_op("csrun::expert_weight_gradient", mutates_args=())
def expert_weight_gradient(left: Tensor, right: Tensor, experts: Tensor, num_experts: int) -> Tensor:
    """Return `left.T @ right` over each expert's rows."""
    result = left.new_zeros(num_experts, left.shape[1], right.shape[1])
    for expert, chosen in _rows_by_expert(experts, num_experts):
        torch.mm(left.index_select(0, chosen).T, right.index_select(0, chosen), out=result[expert])
    return result


def _rows_by_expert(experts: Tensor, num_experts: int) -> Iterator[tuple[int, Tensor]]:
    in_order, order = experts.sort(stable=True)
    starts = torch.searchsorted(in_order, torch.arange(num_experts + 1)).tolist()
    for expert in range(num_experts):
        if starts[expert] < starts[expert + 1]:
            yield expert, order[starts[expert] : starts[expert + 1]]

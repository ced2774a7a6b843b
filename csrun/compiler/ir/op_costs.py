"""Classifies ops into kernel families, and counts their FLOPs."""

import math
import re
from collections.abc import Iterable
from functools import cache

import torch

from csrun.compiler.ir.graph import Op
from csrun.errors import CannotCompile
from csrun.system import torch_private

_FAMILIES = {
    "matmul": r"^(add|badd)?b?mm$|accumulate_matmul",
    "attention": r"attention",
    "convolution": r"^convolution",
    "embedding": r"embedding|add_rows",
    "norm": r"_norm",
    "softmax": r"softmax",
    "loss": r"_loss|cross_entropy",
    "pooling": r"_pool|^upsample",
    "random": r"^(bernoulli|rand|normal|uniform|exponential|multinomial)|dropout",
    "activation": r"^(relu|gelu|silu|elu|mish|leaky_relu|tanh|sigmoid|softplus|hard|threshold|glu)",
    "reduction": r"^(sum|prod|a?max|a?min|arg|var|std|any|all|logsumexp|cum|sort|topk|accumulate)",
    "movement": r"^(cat|clone|_to_copy|index|gather|scatter|slice|flip|roll|overwrite|collect)|_pad",
    "fill": r"^(full|zeros|ones|empty|arange|scalar_tensor|fill|eye)",
}


def require_kernels(ops: Iterable[Op]) -> None:
    """Raise a CannotCompile for the first op that has no CPU implementation."""
    for op in ops:
        if op.schema and not torch_private.has_cpu_kernel(op.target):
            raise CannotCompile(
                f"No kernel matches the op {op.target} in {op.origin.layer} at {op.origin.place}: "
                "it has no CPU implementation. Register one, or use another op."
            )


def match_kernel(op: Op) -> str:
    """Return the op's kernel family, or `generic` if it belongs to none."""
    is_pointwise = op.schema and torch.Tag.pointwise in op.target.tags
    return _family(op.name) or ("pointwise" if is_pointwise else "generic")


@cache
def _family(name: str) -> str | None:
    return next((kernel for kernel, pattern in _FAMILIES.items() if re.search(pattern, name)), None)


def count_flops(op: Op) -> float:
    family = _family(op.name)
    if op.name.startswith("csrun::expert_"):
        return 2 * op.operands[0].size * op.operands[1].shape[-1]
    if family == "matmul":
        inner = op.operands[-2].shape[-1]
        return 2 * op.result.size * (inner if isinstance(inner, int) else 1)
    if family == "attention" and op.is_static and "key" in op.args:
        matmuls = 5 if op.name.endswith("backward") else 2
        return 2 * matmuls * op.args["query"].size * op.args["key"].shape[-2]
    if family == "convolution" and op.is_static:
        output = op.args.get("grad_output", op.result)
        positions = op.args["input"] if op.args["transposed"] else output
        # The backward op runs one convolution for the input's gradient and one for the weight's, if needed.
        convolutions = sum(op.args.get("output_mask", [True])[:2])
        return 2 * convolutions * positions.size * math.prod(op.args["weight"].shape[1:])
    return max([tensor.size for tensor in op.outputs] + [1])

"""Refuses a trace whose difference from plain PyTorch the user's own training loop could see.

The Trainer owns its model, batches and RNGs. A script that calls `csrun.compile` may look at any of them.
"""

from torch import nn

from csrun.compiler.ir.graph import Op
from csrun.compiler.passes.keyed_dropout import FUSED_ATTENTION, use_keyed_dropout
from csrun.compiler.tracing.traced_run import TracedRun
from csrun.errors import CannotCompile
from csrun.model_api.model_state import has_sparse_gradients


class Unsettled(CannotCompile):
    """The model changed an attribute. If that was a cache, it can be compiled after one plain call."""


def require_no_visible_difference(model: nn.Module, run: TracedRun, *, training: bool) -> None:
    if run.changes_batch:
        raise CannotCompile("The model changes one of its arguments in place. Clone it first.")
    if run.stored_tensors:
        raise CannotCompile(
            f"The model stores a tensor in `{next(iter(run.stored_tensors.values()))}`, which a compiled "
            "call does not do. Return the tensor instead."
        )
    # A string is a setting that a library works out, as transformers does with `config.problem_type`.
    if change := next((change for change in run.changes if not isinstance(change.new, str)), None):
        raise Unsettled(f"The model changes `{change.name}` in its forward. Keep that state in a buffer.")
    if op := _first_unrepeatable_draw(run):
        raise CannotCompile(
            f"The model draws random numbers at {op.origin.place}, and the pipeline would draw others. Draw "
            "them before the call, and pass them as an argument."
        )
    if training and has_sparse_gradients(model):
        raise CannotCompile("The pipeline gives dense gradients. Remove sparse=True from the embedding.")
    for module in model.modules():
        if not training and isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
            raise CannotCompile(
                "Without gradients, nn.TransformerEncoder returns zeros for padding, and the pipeline does "
                "not. Give it enable_nested_tensor=False."
            )


def is_dropout(op: Op) -> bool:
    return op.rng_id is not None and op.name in ("bernoulli", FUSED_ATTENTION)


def is_coin_toss(op: Op) -> bool:
    """Whether the op is `torch.rand([])`, which layer drop calls even at a probability of 0."""
    return op.name == "rand" and not op.result.shape


def _first_unrepeatable_draw(run: TracedRun) -> Op | None:
    """Only keyed dropout is allowed, since a replay can repeat its masks, and a toss that nothing uses."""
    keyed = use_keyed_dropout(run.graph)
    used = [op for op in keyed.ops if op.rng_id is not None and op.name in ("bernoulli", "rand")]
    others = [op for op in run.all_ops if op.rng_id is not None and not (is_dropout(op) or is_coin_toss(op))]
    return next(iter(used + others), None)

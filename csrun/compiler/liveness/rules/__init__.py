"""The liveness rule of each op. To add one, subclass `base.Rule` and list it here."""

from csrun.compiler.ir.graph import Op, Phase
from csrun.compiler.liveness.rules import attention, indexing, matmul_and_sum, pointwise, row_wise
from csrun.compiler.liveness.rules.base import Rule
from csrun.compiler.liveness.state import LivenessState
from csrun.compiler.microbatching.rules import POINTWISE

_OP_NAMES: dict[type[Rule], str] = {
    pointwise.Pointwise: " ".join(POINTWISE),
    pointwise.ShapeOnly: "empty_like full_like ones_like rand_like randint_like randn_like",
    row_wise.LayerNormBackward: "native_layer_norm_backward",
    row_wise.Loss: "cross_entropy nll_loss_backward nll_loss_forward",
    indexing.Indexing: "gather index index_add index_put index_select scatter_add",
    indexing.Concatenation: "cat slice_backward",
    indexing.Overwrite: "overwrite",
    matmul_and_sum.Sum: "sum",
    matmul_and_sum.Matmul: "accumulate_matmul addmm baddbmm bmm mm",
    attention.Softmax: "_safe_softmax _softmax",
    attention.SoftmaxBackward: "_softmax_backward_data",
    attention.FusedAttention: """_scaled_dot_product_flash_attention_for_cpu dropout_attention
        _scaled_dot_product_flash_attention_for_cpu_backward dropout_attention_backward""",
}
_RULES = {name: rule for rule, names in _OP_NAMES.items() for name in names.split()}


def rule_for(op: Op, state: LivenessState) -> Rule:
    """Return the first that applies of the op's own rule, `RowWise`, `BooleanIndexing` and the default."""
    if op.phase is Phase.FINISH:
        return Rule(op, state)
    tensors = [*op.operands, *(buffer.whole for buffer in op.outputs)]
    if op.is_static and not op.written and all(view.size for view in tensors):
        for kind in (_RULES.get(op.name, row_wise.RowWise), row_wise.RowWise):
            if (op.rng_id is None or kind is pointwise.ShapeOnly) and (rule := kind(op, state)).applies():
                return rule
    rule = indexing.BooleanIndexing(op, state)
    return rule if rule.applies() else Rule(op, state)

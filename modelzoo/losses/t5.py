"""T5's loss. In tensor names, B is the batch, T the target sequence and V the vocabulary."""

from torch import Tensor, nn
from torch.nn import functional as F

from modelzoo.common.registry import registry


@registry.register_loss("T5ForConditionalGenerationLoss")
class T5ForConditionalGenerationLoss(nn.Module):
    """The cross-entropy summed where the mask is 1, then scaled as `mlm_loss_scaling` says."""

    def __init__(
        self, lm_loss_weight: float = 1.0, mlm_loss_scaling: str = "batch_size", label_smoothing: float = 0.0
    ) -> None:
        super().__init__()
        self.weight, self.scaling, self.label_smoothing = lm_loss_weight, mlm_loss_scaling, label_smoothing

    def forward(
        self, logits_BTV: Tensor, labels_BT: Tensor, mask_BT: Tensor, loss_weight: Tensor | None = None
    ) -> Tensor:
        losses = F.cross_entropy(logits_BTV.flatten(0, 1), labels_BT.flatten(), reduction="none")
        if self.label_smoothing and self.training:
            uniform = -logits_BTV.flatten(0, 1).float().log_softmax(-1).mean(-1)
            losses = (1 - self.label_smoothing) * losses + self.label_smoothing * uniform
        if self.scaling == "precomputed_num_masked" and loss_weight is not None:
            return (losses * (mask_BT * loss_weight.reshape(-1, 1)).flatten()).sum() / labels_BT.shape[0]
        total = (losses * mask_BT.flatten()).sum()
        if self.scaling == "num_masked":
            return total / mask_BT.sum().clamp(min=1)
        return total / labels_BT.shape[0] * self.weight

    def denominator(self, mask_BT: Tensor, has_loss_weight: bool) -> float:
        """What the loss is the mean over. Gradient accumulation weights each batch by it."""
        is_precomputed = self.scaling == "precomputed_num_masked" and has_loss_weight
        return float(mask_BT.sum()) if is_precomputed or self.scaling == "num_masked" else 1.0

"""The loss of a model that predicts each position's next token."""

from torch import Tensor, nn
from torch.nn import functional as F

from modelzoo.common.registry import registry


def summed_cross_entropy(logits_BSV: Tensor, labels_BS: Tensor, mask_BS: Tensor) -> Tensor:
    losses = F.cross_entropy(logits_BSV.flatten(0, 1), labels_BS.flatten(), reduction="none")
    return (losses * mask_BS.flatten()).sum()


@registry.register_loss("GPTLMHeadModelLoss")
class GPTLMHeadModelLoss(nn.Module):
    """The cross-entropy where the mask is 1, divided by the number of those tokens or by the batch size.

    `loss_weight` applies only when dividing by the batch size.
    """

    def __init__(self, loss_scaling: str = "num_tokens", loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_scaling, self.loss_weight = loss_scaling, loss_weight

    def forward(self, logits_BSV: Tensor, labels_BS: Tensor, mask_BS: Tensor) -> Tensor:
        total = summed_cross_entropy(logits_BSV, labels_BS, mask_BS)
        if self.loss_scaling == "batch_size":
            return total / labels_BS.shape[0] * self.loss_weight
        return total / mask_BS.sum().clamp(min=1)

    def denominator(self, mask_BS: Tensor) -> float:
        """What the loss is the mean over. Gradient accumulation weights each batch by it."""
        return 1.0 if self.loss_scaling == "batch_size" else float(mask_BS.sum())

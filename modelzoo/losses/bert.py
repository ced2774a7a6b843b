"""The losses of BERT's pre-training and of its classifier."""

from torch import Tensor, nn
from torch.nn import functional as F

from modelzoo.common.registry import registry


@registry.register_loss("BertPretrainModelLoss")
class BertPretrainModelLoss(nn.Module):
    """The masked tokens' summed cross-entropy over the batch size, plus the mean next-sentence loss."""

    def __init__(self, mlm_loss_weight: float = 1.0, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.mlm_loss_weight, self.label_smoothing = mlm_loss_weight, label_smoothing

    def forward(
        self,
        logits_BPV: Tensor,
        labels_BP: Tensor,
        mask_BP: Tensor,
        *,
        nsp_logits: Tensor | None = None,
        nsp_labels: Tensor | None = None,
        mlm_loss_scale: Tensor | None = None,
    ) -> Tensor:
        """If given, `mlm_loss_scale` [batch, 1] replaces `mlm_loss_weight`. P is the predicted positions."""
        losses = F.cross_entropy(
            logits_BPV.flatten(0, 1),
            labels_BP.flatten(),
            reduction="none",
            label_smoothing=self.label_smoothing if self.training else 0.0,
        )
        weights_BP = mask_BP * (self.mlm_loss_weight if mlm_loss_scale is None else mlm_loss_scale)
        loss = (losses * weights_BP.flatten()).sum() / labels_BP.shape[0]
        if nsp_logits is None or nsp_labels is None:
            return loss
        return loss + F.cross_entropy(nsp_logits, nsp_labels)


@registry.register_loss("BertForSequenceClassificationLoss")
class BertForSequenceClassificationLoss(nn.Module):
    """Cross-entropy, binary cross-entropy for multi-label problems, or mean squared error for regression."""

    def __init__(self, problem_type: str = "single_label_classification") -> None:
        super().__init__()
        self.problem_type = problem_type

    def forward(self, logits_BL: Tensor, labels: Tensor) -> Tensor:
        if self.problem_type == "regression":
            return F.mse_loss(logits_BL.float(), labels)
        if self.problem_type == "multi_label_classification":
            return F.binary_cross_entropy_with_logits(logits_BL.float(), labels)
        return F.cross_entropy(logits_BL, labels)

import pytest
import torch
from torch.nn import functional as F

from modelzoo.losses.t5 import T5ForConditionalGenerationLoss

LOGITS = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([[0, 1, 2, 3], [4, 0, 0, 0]])
MASK = torch.tensor([[1.0, 1, 1, 1], [1, 0, 0, 0]])


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize(
    ("scaling", "loss_weight", "factors"),
    [
        ("num_masked", None, (1 / 5, 1 / 5)),
        ("batch_size", None, (0.15, 0.15)),
        ("batch_size", torch.tensor([[2.0], [6.0]]), (0.15, 0.15)),
        ("precomputed_num_masked", None, (0.15, 0.15)),
        ("precomputed_num_masked", torch.tensor([[2.0], [6.0]]), (1, 3)),
    ],
)
def test_each_scaling(scaling, loss_weight, factors, smoothing):
    losses = F.cross_entropy(LOGITS.mT, LABELS, reduction="none", label_smoothing=smoothing)
    loss = T5ForConditionalGenerationLoss(0.3, scaling, smoothing)(LOGITS, LABELS, MASK, loss_weight)
    torch.testing.assert_close(loss, losses[0].sum() * factors[0] + losses[1, 0] * factors[1])


def test_a_batch_without_labels_has_no_loss():
    assert T5ForConditionalGenerationLoss(mlm_loss_scaling="num_masked")(LOGITS, LABELS, 0 * MASK) == 0

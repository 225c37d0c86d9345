"""The one pair loss, for reward training and DPO."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def pair_loss(margins: Tensor, *, tie: Tensor, required: Tensor, offset: Tensor, weight: Tensor) -> Tensor:
    """The loss of each pair. All arguments have shape [pairs].

    A preference costs -log sigmoid(margin + offset - required), where `required` is TRL's `margin` column. A tie
    costs the mean of that loss for both orders, with no required margin, which is least at margin + offset = 0.
    """
    if any(tensor.shape != (len(margins),) for tensor in (margins, tie, required, offset, weight)):
        raise ValueError("pair_loss takes one value a pair; other shapes would broadcast silently.")
    logits = margins.float() + offset
    tied = -(logsigmoid(logits) + logsigmoid(-logits)) / 2
    return weight * tied.where(tie, -logsigmoid(logits - required))

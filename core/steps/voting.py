from collections.abc import Sequence

import torch


def vote(*deltas: torch.Tensor, weights: Sequence[float], average: bool) -> torch.Tensor:
    """Elect each element's sign by the weighted sum, and add up, or average, the deltas that agree."""
    weighted = [delta * weight for delta, weight in zip(deltas, weights, strict=True)]
    # Comparing in place gives floats. By way of booleans it takes ten times as long.
    sign = sum(weighted[1:], weighted[0].clone()).ge_(0).mul_(2).sub_(1)
    total, divisor = torch.zeros_like(sign), torch.zeros_like(sign)
    for delta, weight in zip(weighted, weights, strict=True):
        agrees = delta.sign().mul_(sign).clamp_(min=0)
        total.addcmul_(delta, agrees)
        divisor.add_(agrees, alpha=weight)
    return total.div_(divisor.add_(divisor.clone().eq_(0))) if average else total

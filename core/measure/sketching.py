"""Gathering a layer's `Sketch` while it runs. The sums stay on the layer's device, and nothing waits for them."""

from functools import cache

import torch

from ..model.sketch import HELD_OUT, RANK, Sketch

_TOKENS_A_CALL = 1024  # an even sample, so that a video costs no more than a picture
_HOLD_OUT_EVERY = 8  # by place in the sequence, so that a word of the prompt is held out at every step or at none
_RANDOM_FACTORS = 4099  # a prime, so that calls of one size do not meet the same ones again
_NOISE = 1e-6  # of the strongest direction: fp32 sums cannot tell a weaker one


class RunningSketch:
    def __init__(self, width: int, device: torch.device, is_transposed: bool) -> None:
        self._is_transposed = is_transposed
        self._squares = torch.zeros(width, dtype=torch.float32, device=device)
        self._sums = torch.zeros(HELD_OUT + RANK, width, dtype=torch.float32, device=device)
        self._calls = self._seen = self._tokens = 0

    def add(self, inputs: torch.Tensor) -> None:
        """`inputs` end in the sequence and the channels."""
        length, width, device = torch.atleast_2d(inputs).shape[-2], inputs.shape[-1], inputs.device
        tokens = inputs.reshape(-1, width)
        stride = -(-len(tokens) // _TOKENS_A_CALL) | 1  # odd, to visit every column of a picture
        numbers = range(self._calls % stride, len(tokens), stride)
        sample = tokens[numbers.start :: stride].float()
        counted = torch.arange(len(numbers), device=device)
        is_held_out = _is_held_out(numbers.start + stride * counted, length)[:, None]

        factors = _random(_RANDOM_FACTORS, HELD_OUT, device)[(self._seen + counted) % _RANDOM_FACTORS]
        probed = sample @ _random(width, RANK, device)
        self._sums += torch.cat([factors * is_held_out, probed * ~is_held_out], 1).T @ sample
        self._squares += (~is_held_out).float()[:, 0] @ sample.square()
        self._calls += 1
        self._seen += len(numbers)
        self._tokens += len(numbers) - int(_is_held_out(torch.tensor(numbers, device="cpu"), length).sum())

    def finished(self) -> Sketch:
        """Nyström's approximation: with the probes R and Y = R'X'X, the directions are (YR)^-1/2 Y."""
        held_out, products = self._sums.cpu().double().split([HELD_OUT, RANK])
        strengths, vectors = torch.linalg.eigh(products @ _random(products.shape[1], RANK, products.device).double())
        is_real = strengths > _NOISE * strengths[-1]
        directions = (vectors * torch.where(is_real, strengths.rsqrt(), 0)).T @ products
        rest = (self._squares.cpu() - directions.square().sum(0)).clamp(min=0)
        return Sketch(torch.cat([rest[None], held_out, directions]).bfloat16(), self._tokens, self._is_transposed)


def _is_held_out(numbers: torch.Tensor, length: int) -> torch.Tensor:
    return numbers % length % _HOLD_OUT_EVERY == _HOLD_OUT_EVERY - 1


@cache
def _random(rows: int, columns: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(rows)
    return torch.randn(rows, columns, generator=generator, dtype=torch.float32, device="cpu").to(device)

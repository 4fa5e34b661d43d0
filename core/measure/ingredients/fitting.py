"""Choosing the few models whose weighted sum is nearest to another, by least squares on their inner products."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch

MOST_INGREDIENTS = 8
LEAST_SHARE, _ROUNDING_BIAS = 0.005, 0.02
_EXACT = 1e-4  # a relative remainder below this counts as no better
_CLEAR = 12  # a difference in cost that chance gives once in thousands


@dataclass(frozen=True)
class Mixture:
    numbers: tuple[int, ...]  # of the ingredients
    shares: torch.Tensor  # for each group of tensors, that of each ingredient
    doubts: torch.Tensor  # their standard errors
    groups: torch.Tensor  # for each tensor, the group that it shares its shares with
    cost: float  # twice the negative log-likelihood, plus a price for each share

    def differs_from(self, coarser: "Mixture") -> bool:
        """True if some tensor's share does, by more than chance or the bias of rounding gives."""
        theirs = dict(zip(coarser.numbers, coarser.shares[coarser.groups].T, strict=True))
        return any(
            ((shares - theirs.get(number, 0)).abs() > _ROUNDING_BIAS + 4 * doubts).any()
            for number, shares, doubts in zip(
                self.numbers, self.shares[self.groups].T, self.doubts[self.groups].T, strict=True
            )
        )


@dataclass(frozen=True)
class Products:
    """For each tensor, the inner products of the same values of all the models, and how many values those are."""

    grams: torch.Tensor
    counts: torch.Tensor

    @classmethod
    def of(cls, tensors: Sequence[tuple[torch.Tensor, float]], numbers: list[int]) -> "Products":
        grams = torch.stack([gram[numbers][:, numbers] for gram, _ in tensors])
        return cls(grams, grams.new_tensor([count for _, count in tensors]))

    def energies(self) -> torch.Tensor:
        """The mean square of each tensor of model 0. One that is all zeros gets a little, so that it can divide."""
        squares = self.grams[:, 0, 0] / self.counts
        return squares + 1e-6 * squares.mean() + 1e-30

    def remainders(self, mixture: Mixture) -> torch.Tensor:
        """The mean square of what the mixture leaves of each."""
        factors = torch.nn.functional.pad(-mixture.shares[mixture.groups], (1, 0), value=1)
        numbers = [0, *mixture.numbers]
        squares = torch.einsum("ti,tij,tj->t", factors, self.grams[:, numbers][:, :, numbers], factors)
        return squares.clamp(min=0) / self.counts


class Fitter:
    """Fits one share for each ingredient in each group of tensors."""

    def __init__(self, products: Products, variances: torch.Tensor, groups: torch.Tensor) -> None:
        """Each tensor counts by the inverse of its `variances`, the mean square of what no mixture explains."""
        weights = torch.nn.functional.one_hot(groups).T / variances
        self._grams, self._groups = torch.tensordot(weights, products.grams, 1), groups
        self._count, self._price = float(products.counts.sum()), len(weights) + 6 * math.sqrt(2 * len(weights)) + 20

    def fit(self, target: int, numbers: Sequence[int]) -> Mixture:
        chosen = torch.tensor(numbers)
        gram, products = self._grams[:, chosen[:, None], chosen], self._grams[:, chosen, target]
        energy = self._grams[:, target, target]
        diagonal = gram.diagonal(0, 1, 2)
        diagonal += 1e-13 * diagonal + 1e-30  # two ingredients may be equal in a group
        factors, pivots, _ = torch.linalg.lu_factor_ex(gram)
        shares = torch.linalg.lu_solve(factors, pivots, products[..., None])[..., 0]
        left = float((energy - (shares * products).sum(1)).clamp(min=0).sum() + _EXACT**2 * energy.sum()) + 1e-30
        inverse = torch.linalg.lu_solve(factors, pivots, torch.eye(len(chosen)).to(gram).expand_as(gram))
        doubts = (inverse.diagonal(0, 1, 2).abs() * left / self._count).sqrt()
        cost = self._count * math.log(left) + self._price * len(chosen)
        return Mixture(tuple(numbers), shares, doubts, self._groups, cost)

    def best(self, target: int, pool: Collection[int]) -> Mixture:
        """Add, drop or swap one ingredient at a time while that pays. Then drop those that hardly count."""
        best = min((self.fit(target, [it]) for it in pool), key=_cost)
        while (better := min(self._neighbours(target, best, pool), key=_cost, default=best)).cost < best.cost - 1:
            best = better
        is_real = (best.shares.abs() - 2 * best.doubts).amax(0) >= LEAST_SHARE
        kept = [number for number, it in zip(best.numbers, is_real, strict=True) if it]
        return self.fit(target, kept or best.numbers)

    def rivals(self, best: Mixture, pool: Collection[int]) -> list[tuple[int, int]]:
        """The pairs of an ingredient and another model that could stand in its place."""
        swaps = [(old, new) for old in best.numbers for new in pool if new not in best.numbers]
        return [it for it in swaps if self.fit(0, _swapped(best.numbers, *it)).cost < best.cost + _CLEAR]

    def leans_on(self, best: Mixture, others: torch.Tensor) -> bool:
        """True if it fits clearly better with a good share of this weighted sum of other models."""
        basis = torch.cat([torch.eye(len(others)).to(others)[[0, *best.numbers]], others[None]])
        grams = basis @ self._grams @ basis.T
        fitter = Fitter(
            Products(grams, grams.new_tensor(self._count)), grams.new_ones(len(grams)), torch.arange(len(grams))
        )
        wider = fitter.fit(0, range(1, len(basis)))
        precisions = wider.doubts[:, -1] ** -2
        share = float((wider.shares[:, -1] * precisions).sum() / precisions.sum())
        return share > 0.1 and share**2 * float(precisions.sum()) > _CLEAR

    def _neighbours(self, target: int, mixture: Mixture, pool: Collection[int]) -> Iterator[Mixture]:
        now = mixture.numbers
        unused = [it for it in pool if it not in now]
        lists = [[*now, it] for it in unused if len(now) <= MOST_INGREDIENTS]
        lists += [[it for it in now if it != old] for old in now if len(now) > 1]
        lists += [_swapped(now, old, new) for old in now for new in unused if len(now) > 1]
        return (self.fit(target, it) for it in lists)


def best_mixture(
    products: Products,
    groupings: Sequence[torch.Tensor],
    pool: Collection[int],
    check_in: Callable[[], None],
) -> tuple[Mixture, Fitter]:
    """The best for model 0, under ever finer groupings. A second round weights each tensor by how well it fitted."""
    energies = products.energies()
    variances = energies
    for _ in range(2):
        fitters = [Fitter(products, variances, groups) for groups in groupings]
        best = fitters[0].best(0, pool), fitters[0]
        for fitter in fitters[1:]:
            check_in()
            finer = fitter.best(0, pool)
            if finer.cost < best[0].cost and finer.differs_from(best[0]):
                best = finer, fitter
        variances = products.remainders(best[0]) + _EXACT**2 * energies
    return best


def _swapped(numbers: Sequence[int], old: int, new: int) -> list[int]:
    return [new if it == old else it for it in numbers]


def _cost(mixture: Mixture) -> float:
    return mixture.cost

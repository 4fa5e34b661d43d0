"""From the samples to the findings. A share is stated only if the mixture explains the model, and no other does."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import compress

import torch

from ...basics.errors import WeightloomError
from ...basics.wording import counted, some
from ...engine import Progress
from ...model.state_dict import StateDict
from .findings import Ingredients
from .fitting import LEAST_SHARE, MOST_INGREDIENTS, Fitter, Mixture, best_mixture
from .remainder import TOLERANCE, Probe, rounding_errors, shares_beside_low_rank
from .samples import Samples

_EQUAL = 1e-6  # a distance that is no more than the noise of the sums
_NOISE_OF_16_BITS = 0.002
_SMALL = 0.3  # of the remainder that models which are merely related would leave
_MOST_DRAWN = 1.5  # times the least remainder
_MOST_DOUBT, _MOST_DOUBT_IN_A_BLOCK = 0.02, 0.025  # standard errors of a share
_PROBES, _PROBE_ROWS, _PROBE_COLUMNS = 4, 256, 2048
_PROBE_SHARE = 0.006  # of the values, for all of them


def find_ingredients(
    state_dict: StateDict, candidates: Iterable[StateDict], *, progress: Progress | None = None
) -> Ingredients:
    """Find the candidates, and their shares, whose weighted sum is the model. It reads under 2% of each."""
    if state_dict.anatomy.of_kind("lora"):
        raise WeightloomError(f"{state_dict.name} is a LoRA, and this is for models. Compare measures two LoRAs.")
    samples = Samples(state_dict, candidates)
    search = _Search(samples, progress or (lambda *_: None))
    found = search.findings()
    part = f" in its {samples.component}" if len(state_dict.anatomy.components) > 1 else ""
    found.report.add("Searched", f"{counted(found.searched, 'model')} of the same layout{part}")
    if samples.partial:
        found.report.add("Left out", f"since they lack some of its layers: {some(samples.partial)}")
    if samples.damaged:
        found.report.warn(
            f"Left out, since they are damaged or in a format that cannot be read: {some(samples.damaged)}."
        )
    found.describe(Counter(it.encoding for it in samples.tensors[0].values()).most_common(1)[0][0])
    return found


class _Search:
    def __init__(self, samples: Samples, progress: Progress) -> None:
        self._samples, self._check_in = samples, partial(progress, 100, 100)
        self._plain, self._weighted, values = samples.read(lambda done: progress(int(100 * done), 100))
        self._names, self._differences = samples.names, cache(samples.other_differences)
        self._scales = samples.sizes / self._plain.counts  # from a strip's sums to its tensor's
        whole = torch.tensordot(self._scales, self._plain.grams, 1)
        self._energy = float(whole[0, 0]) or 1.0
        self._distances = ((whole.diag() + whole.diag()[:, None] - 2 * whole).clamp(min=0) / self._energy).sqrt()
        self._noises = self._rounding_noises(values.repeat(2**16 // len(values) + 1)[: 2**16].view(-1, 1024))

    def findings(self) -> Ingredients:
        names, distances, differences = self._names, self._distances[0].tolist(), self._differences
        pool = sorted((it for it in range(1, len(names)) if not self._is_itself(it)), key=distances.__getitem__)
        found = Ingredients(remainder=distances[pool[0]] if pool else 1.0, searched=len(pool))
        found.nearest = {names[it]: distances[it] for it in pool[:3]}
        equal = sorted((it for it in pool if distances[it] < _EQUAL), key=lambda it: len(differences(it)))
        coarser = self._quantized_copies([it for it in pool if it not in equal])
        found.copies = [names[it] for it in equal if not differences(it)]
        found.quantized_copies = [names[it] for it in coarser if not differences(it)]
        if equal:
            found.shares, found.remainder, found.remainder_is = {names[equal[0]]: 1.0}, 0.0, "nothing"
            found.also_differs_in = differences(equal[0])
            return found
        pool = [it for it in pool if it not in coarser]
        # The rounding errors of close models are alike, so a quantized one seems to explain those of this one.
        unquantized = [it for it in pool if self._noises[it] < _NOISE_OF_16_BITS]
        for tried in (unquantized, pool) if unquantized != pool else (pool,):
            if tried and not (found.shares or found.undecided):
                self._explain(tried, found)
        return found

    def _is_itself(self, number: int) -> bool:
        model, candidate = (self._samples.models[it].provenance.sources for it in (0, number))
        is_source = bool(candidate) and candidate <= model
        return is_source and bool(self._distances[0, number] < _EQUAL) and not self._differences(number)

    def _explain(self, pool: list[int], found: Ingredients) -> None:
        blocks = self._samples.blocks
        by_block = torch.tensor([blocks.index(it) for it in blocks]).unique(return_inverse=True)[1]
        groupings = [torch.zeros_like(by_block), by_block, torch.arange(len(blocks))]
        mixture, fitter = best_mixture(self._weighted, groupings, pool, self._check_in)
        if len(mixture.numbers) > MOST_INGREDIENTS:
            return
        corners = dict(self._corners(mixture))
        probes = self._probes(mixture, corners)
        rivals = fitter.rivals(mixture, pool)
        kind = "" if self._is_only_related(mixture, fitter, pool) else self._kind_of_remainder(mixture, pool, probes)
        if kind in ("", "small", "low rank") and corners and self._noises[0] < _NOISE_OF_16_BITS:
            refitted, kept = _beside_low_rank(mixture, corners)
            beside = self._probes(refitted, kept)
            is_as_near = self._remainder(refitted) < min(_MOST_DRAWN * self._remainder(mixture), 0.5)
            if _has_low_rank(beside) and is_as_near and not (kind and len(mixture.shares) > 1):
                mixture, kind, probes = refitted, "low rank", beside
                rivals = [it for it in rivals if it[0] in mixture.numbers and self._are_copies(*it)]
        if kind:
            self._state(mixture, kind, rivals, probes, found)

    def _state(
        self, mixture: Mixture, kind: str, rivals: list[tuple[int, int]], probes: list[Probe], found: Ingredients
    ) -> None:
        """Put a mixture that explains the model into the findings, with those of its shares that are sure."""
        blocks = self._samples.blocks
        shares, doubts = self._mean_shares(mixture, torch.ones(len(blocks), dtype=torch.bool))
        names = [self._names[it] for it in mixture.numbers]
        strangers = [self._names[new] for old, new in rivals if not self._are_copies(old, new)]
        if strangers or not doubts.max() <= _MOST_DOUBT:
            found.undecided = list(dict.fromkeys(names + strangers))
            return
        found.shares = dict(sorted(_named(names, shares).items(), key=lambda it: -it[1]))
        found.remainder, found.remainder_is = self._remainder(mixture), kind
        if len(names) == 1 and kind in ("nothing", "rounding"):
            found.also_differs_in = self._differences(mixture.numbers[0])
        found.rank = max(it.rank or 0 for it in probes) if kind == "low rank" else None
        for old, new in rivals:
            found.stand_ins.setdefault(self._names[old], []).append(self._names[new])
        if len(mixture.shares) > 1:
            for block in dict.fromkeys(blocks):
                own, doubts = self._mean_shares(mixture, torch.tensor([it == block for it in blocks]))
                found.blocks[block] = _named(names, own) if doubts.max() <= _MOST_DOUBT_IN_A_BLOCK else None
        if (hidden := min((it.hidden for it in probes), default=self._noises[0])) > _NOISE_OF_16_BITS:
            found.report.add("Rounding hides", f"any further change of less than about {hidden:.1%}")

    def _remainder(self, mixture: Mixture) -> float:
        return math.sqrt(float(self._plain.remainders(mixture) @ self._samples.sizes) / self._energy)

    def _kind_of_remainder(self, mixture: Mixture, pool: list[int], probes: list[Probe]) -> str:
        """Empty if the remainder is too large for the mixture to be believed."""
        if (remainder := self._remainder(mixture)) < 10 * _EQUAL:
            return "nothing"
        if _has_low_rank(probes) and remainder < 0.5:
            return "low rank"
        beyond = max(remainder**2 - (TOLERANCE * self._noises[0]) ** 2, 0) ** 0.5
        excess = max(beyond, min((it.excess for it in probes), default=0))
        if not beyond and excess <= self._noises[0] / 4:
            return "rounding"
        shares, _ = self._mean_shares(mixture, torch.ones_like(mixture.groups))
        return "small" if excess < _SMALL * (shares * self._spreads(mixture.numbers, pool)).norm() else ""

    def _mean_shares(self, mixture: Mixture, is_counted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean shares over some tensors, and their standard errors. Where the ingredients agree, there are none."""
        sizes = torch.bincount(mixture.groups, self._samples.sizes * is_counted) * (mixture.doubts.amax(1) < 1)
        sizes /= sizes.sum()
        return sizes @ mixture.shares, (sizes.square() @ mixture.doubts.square()).sqrt()

    def _is_only_related(self, mixture: Mixture, fitter: Fitter, pool: list[int]) -> bool:
        """Any finetunes of one base average to something near that base, and then every further one helps."""
        others = [
            it
            for it in pool
            if all(self._distances[it, used] > self._noises[it] / 2 + _EQUAL for used in mixture.numbers)
        ]
        if not others:
            return False
        weights = torch.zeros_like(self._distances[0])
        weights[others] = self._distances[mixture.numbers[0], others] ** -2
        return fitter.leans_on(mixture, weights / weights.sum())

    def _spreads(self, numbers: Iterable[int], pool: list[int]) -> torch.Tensor:
        """How far each of these is from a base that it may share with its nearest relative."""
        nearest = [
            min((float(self._distances[it, other]) for other in pool if not self._are_copies(it, other)), default=0)
            for it in numbers
        ]
        return torch.tensor([it / 2**0.5 if it < 0.5 else 0 for it in nearest], dtype=torch.float64)

    def _are_copies(self, one: int, other: int) -> bool:
        """True if no more than the rounding of a 16-bit type parts them."""
        noise = max(self._noises[one], self._noises[other])
        return float(self._distances[one, other]) <= _EQUAL + TOLERANCE * min(noise, _NOISE_OF_16_BITS)

    def _quantized_copies(self, pool: list[int]) -> list[int]:
        """Those that are as far from the model as their rounding explains, and that no other model helps to explain."""
        variances = self._plain.energies()
        fitter = Fitter(self._plain, variances, torch.zeros(len(variances), dtype=torch.long))
        copies: list[int] = []
        for number in sorted(pool, key=self._noises.__getitem__):
            noise = self._noises[number]
            if noise > 2 * self._noises[0] and noise / TOLERANCE < self._distances[0, number] < noise * TOLERANCE:
                self._check_in()
                others = [it for it in pool if self._distances[it, number] >= _EQUAL]
                best = fitter.best(number, [0, *others])
                shares = zip(best.numbers, best.shares[0].tolist(), strict=True)
                if all(it in (0, *copies) or abs(share) < 0.1 for it, share in shares):
                    copies.append(number)
        return copies

    def _rounding_noises(self, values: torch.Tensor) -> list[float]:
        """For each model, the relative error that its types leave in such values."""
        kinds = {it.encoding: it for tensors in self._samples.tensors for it in tensors.values()}
        energy = float(values.double().square().sum()) or 1
        errors = {
            name: float(rounding_errors(it, values).double().square().sum()) / energy for name, it in kinds.items()
        }
        shares = (self._plain.grams[:, 0, 0] * self._scales / self._energy).tolist()
        return [
            sum(errors[tensors[key].encoding] * it for key, it in zip(self._samples.keys, shares, strict=True)) ** 0.5
            for tensors in self._samples.tensors
        ]

    def _corners(self, mixture: Mixture) -> Iterator[tuple[int, torch.Tensor]]:
        """Of the layers with the largest remainders, as much as may still be read, in the model and its ingredients."""
        samples, spare, done = self._samples, int(_PROBE_SHARE * self._samples.sizes.sum()), 0
        for index in (self._plain.remainders(mixture) / self._plain.energies()).argsort(descending=True).tolist():
            tensor = samples.tensors[0][samples.keys[index]]
            rows = min(tensor.rows, _PROBE_ROWS, math.isqrt(spare // 2)) // 32 * 32
            columns = min(tensor.numel // tensor.rows, _PROBE_COLUMNS, spare // max(rows, 1)) // 64 * 64
            if done < _PROBES and min(rows, columns) >= 64:
                done, spare = done + 1, spare - rows * columns
                yield index, samples.corner(samples.keys[index], rows, columns, [0, *mixture.numbers])

    def _probes(self, mixture: Mixture, corners: dict[int, torch.Tensor]) -> list[Probe]:
        tensors, keys = self._samples.tensors[0], self._samples.keys
        return [
            Probe.of(tensors[keys[index]], it[0], it[1:], mixture.shares[mixture.groups[index]])
            for index, it in corners.items()
        ]


def _beside_low_rank(mixture: Mixture, corners: dict[int, torch.Tensor]) -> tuple[Mixture, dict[int, torch.Tensor]]:
    """A baked LoRA draws the fit towards models that learned the same. Returns a fit without that, and its corners."""
    shares, doubts = shares_beside_low_rank(list(corners.values()))
    is_real = (shares.abs() >= LEAST_SHARE + 3 * doubts) | (shares.abs() == shares.abs().max())
    kept = {index: torch.cat([it[:1], it[1:][is_real]]) for index, it in corners.items()}
    shares, doubts = shares_beside_low_rank(list(kept.values()))
    numbers = tuple(compress(mixture.numbers, is_real.tolist()))
    return Mixture(numbers, shares[None], doubts[None], torch.zeros_like(mixture.groups), mixture.cost), kept


def _has_low_rank(probes: list[Probe]) -> bool:
    return any(it.rank for it in probes) and all(it.rank is not None for it in probes)


def _named(names: list[str], shares: torch.Tensor) -> dict[str, float]:
    return {name: round(share, 3) + 0.0 for name, share in zip(names, shares.tolist(), strict=True)}

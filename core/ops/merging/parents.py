"""The profiles and weights of a merge by prompts, for models and LoRAs alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, some
from ...model.profile import Profile
from ...model.sketch import Sketch
from ...model.state_dict import StateDict
from ...steps.steering import Steering

_RIDGE = 0.01  # less than for rounding: here the quiet channels tell the parents apart


class Parents:
    def __init__(self, measured: Mapping[str, tuple[Profile | None, float]], label: str) -> None:
        """`measured` has a profile and a weight, by the name of the profile's input."""
        self.profiles = [_with_sketches(name, profile) for name, (profile, _) in measured.items()]
        total = math.fsum(weight for _, weight in measured.values())
        self.shares = [weight / total for _, weight in measured.values()]
        self._names, self._label = list(measured), label
        self._steered: set[str] = set()
        self._plain: dict[str, None] = {}

    def steering(self, name: str, sketches: Sequence[Sketch | None]) -> Steering | None:
        """For a layer, given its sketch in each profile. None if it is to be the plain mean."""
        found = list(filter(None, sketches))
        if len(found) < len(self.profiles) or all(it.equals(found[0]) for it in found[1:]):
            self._plain[name] = None
            return None
        self._steered.add(name)
        inputs = [it.correlations(self._label, _RIDGE, with_held_out=True) for it in found]
        return Steering(inputs, self.shares, self._label)

    def described(self, result: StateDict, noun: str) -> StateDict:
        """The result with the report of what was merged how, and with the profiles among its sources."""
        shares = ", ".join(f"{name} {share:.0%}" for name, share in zip(self._names, self.shares, strict=True))
        report = Report([("By prompts", counted(len(self._steered), "linear layer")), ("Shares", shares)])
        if self._plain:
            report.add(
                "Plain mean", f"{counted(len(self._plain), noun)} that no profile tells apart: {some(self._plain, 2)}"
            )
        if not self._steered and len(self.profiles) > 1:
            report.warn("The profiles are equal, so this is a plain mean. Calibrate each on its own prompts.")
        report.extend(result.report)
        provenance = result.provenance.joined(*(it.provenance for it in self.profiles))
        return replace(result, report=report, provenance=provenance)


def _with_sketches(name: str, profile: Profile | None) -> Profile:
    if profile is None:
        raise WeightloomError(f"`{name}` is empty. Wire in a Calibrate of that model or LoRA, on prompts that suit it.")
    if not profile.sketches:
        raise WeightloomError(f"`{name}` is an older profile, which lacks what a merge needs. Run Calibrate again.")
    return profile

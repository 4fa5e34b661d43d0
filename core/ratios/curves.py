"""Curves from the first block (0) to the last (1). The named ones give SuperMerger's values at 25 blocks."""

import math
from collections.abc import Callable, Sequence

Curve = Callable[[float], float]


def ramp(points: Sequence[float]) -> Curve:
    """A piecewise linear curve through evenly spaced points."""

    def curve(x: float) -> float:
        position = x * (len(points) - 1)
        index = min(int(position), len(points) - 2)
        return points[index] + (points[index + 1] - points[index]) * (position - index)

    return curve


def sample_curve(curve: Curve, count: int) -> list[float]:
    return [round(curve(index / max(count - 1, 1)), 12) for index in range(count)]


def _steps(*runs: tuple[int, int, float]) -> Curve:
    """A step curve over 25 positions, from runs of (first, last, value). It is 0 elsewhere."""
    return lambda x: next((value for low, high, value in runs if low <= round(24 * x) <= high), 0.0)


def _smooth(x: float) -> float:
    return x * x * (3 - 2 * x)


def _triangle(x: float) -> float:
    """A triangle wave between 0 and 1, with a period of 2."""
    return 1 - abs(x % 2 - 1)


def _hermite(x: float) -> float:
    return _smooth(x) + 25 / 6 * x * (1 - x) * (1 - 2 * x)


def _reversed(curve: Curve) -> Curve:
    return lambda x: 1 - curve(x)


def _smooth_steps(times: int) -> dict[str, Curve]:
    curves: dict[str, Curve] = {
        f"SMOOTHSTEP*{times}": lambda x: _triangle(times * _smooth(x)),
        f"SMOOTHSTEP/{times}": lambda x: _smooth(_triangle(times * x)),
    }
    return curves | {f"R_{name}": _reversed(curve) for name, curve in curves.items()}


PRESETS: dict[str, Curve] = {
    "GRAD_V": ramp([1, 0, 1]),
    "GRAD_A": ramp([0, 1, 0]),
    "FLAT_25": ramp([0.25, 0.25]),
    "FLAT_75": ramp([0.75, 0.75]),
    **{f"WRAP{2 * n:02}": _steps((0, n - 1, 1), (25 - n, 24, 1)) for n in (4, 6, 7, 8)},
    "MID12_50": _steps((5, 18, 0.5)),
    "OUT07": _steps((18, 24, 1)),
    "OUT12": _steps((13, 24, 1)),
    "OUT12_5": _steps((12, 12, 0.5), (13, 24, 1)),
    "RING08_SOFT": _steps((6, 8, 1), (16, 18, 1), (5, 9, 0.5), (15, 19, 0.5)),
    "RING08_5": _steps((6, 9, 1), (15, 18, 1)),
    "RING10_5": _steps((5, 9, 1), (15, 19, 1)),
    "RING10_3": _steps((6, 10, 1), (14, 18, 1)),
    "SMOOTHSTEP": _smooth,
    "REVERSE_SMOOTHSTEP": _reversed(_smooth),
    **_smooth_steps(2),
    **_smooth_steps(3),
    **_smooth_steps(4),
    "COSINE": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "REVERSE_COSINE": lambda x: (1 - math.cos(math.pi * x)) / 2,
    "TRUE_CUBIC_HERMITE": lambda x: x and _hermite(x) + (1 - _smooth(x)) / 24,
    "FAKE_CUBIC_HERMITE": _hermite,
    "FAKE_REVERSE_CUBIC_HERMITE": _reversed(_hermite),
    "ALL_A": ramp([0, 0]),
    "ALL_B": ramp([1, 1]),
}
PRESETS["TRUE_REVERSE_CUBIC_HERMITE"] = _reversed(PRESETS["TRUE_CUBIC_HERMITE"])

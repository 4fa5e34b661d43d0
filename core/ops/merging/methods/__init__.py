"""Merge methods. To add one, write its file and append its `Method` to the list of its node here.

A method's function takes fp32 tensors, then by name those of its node's `parameters` that its record lists:

| List | Node | Tensors | Parameters | It returns |
|---|---|---|---|---|
| BLENDS | Blend | a, b | share | the result |
| DIFFERENCES | Add Difference | a, b, c | | what is added to A at strength 1 |
| DELTAS | Merge Deltas | each model less the base | weights | what is added to the base at strength 1 |
"""

from . import linear, model_stock, perpendicular, slerp, ties, train_difference
from .method import Method

__all__ = ["BLENDS", "DELTAS", "DIFFERENCES", "Method"]


def _by_name(*methods: Method) -> dict[str, Method]:
    return {method.name: method for method in methods}


# Saved workflows depend on these orders.
BLENDS = _by_name(linear.LINEAR, slerp.SLERP)
DIFFERENCES = _by_name(linear.ADD, train_difference.TRAIN_DIFFERENCE, perpendicular.PERPENDICULAR)
DELTAS = _by_name(ties.TIES, linear.TASK_ARITHMETIC, linear.DARE, ties.DARE_TIES, ties.DELLA, model_stock.MODEL_STOCK)

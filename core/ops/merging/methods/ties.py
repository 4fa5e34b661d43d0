"""TIES (Yadav et al., 2023), and with other sparsifiers DARE-TIES and DELLA (Deep et al., 2024)."""

from functools import partial

from ....steps.voting import vote
from .method import Method
from .sparsifiers import at_random, by_rank, by_size

_MEAN, _SUM = partial(vote, average=True), partial(vote, average=False)
TIES = Method("ties", _MEAN, ("weights",), is_elementwise=True, sparsifier=by_size, averages=True)
DARE_TIES = Method("dare_ties", _SUM, ("weights",), is_elementwise=True, sparsifier=at_random)
DELLA = Method("della", _MEAN, ("weights",), is_elementwise=True, sparsifier=by_rank, averages=True)

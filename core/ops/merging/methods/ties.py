"""TIES (arXiv:2306.01708), and with other sparsifiers DARE-TIES (arXiv:2311.03099) and DELLA (arXiv:2406.11617)."""

from functools import partial

from ....steps.voting import vote
from .method import Method
from .sparsifiers import at_random, by_rank, by_size

_MEAN, _SUM = partial(vote, average=True), partial(vote, average=False)
TIES = Method("ties", _MEAN, ("weights",), is_elementwise=True, sparsifier=by_size, averages=True)
DARE_TIES = Method("dare_ties", _SUM, ("weights",), is_elementwise=True, sparsifier=at_random)
DELLA = Method("della", _MEAN, ("weights",), is_elementwise=True, sparsifier=by_rank, averages=True)

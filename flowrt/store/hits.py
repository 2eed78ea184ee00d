"""What a retriever finds in a shard."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_PASSAGES = 3


class Hit(NamedTuple):
    """A record's position and score, and the row ids and scores of its best chunks."""

    position: int
    score: float
    passages: list[tuple[int, float]]


def best_with_ties(scores: NDArray[Any], count: int, margin: float = 0.0) -> NDArray[np.intp]:
    """The indexes of the highest scores, and of all that tie with the last of them.

    Ties break by key, which only the caller knows.
    """
    if len(scores) <= count:
        return np.arange(len(scores))
    return np.flatnonzero(scores >= np.partition(scores, -count)[-count] - margin)

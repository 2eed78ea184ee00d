"""Vectors at two bits a dimension, for a quick first pass whose error is known.

Nothing is trained. Vectors are centred and given a fixed, pseudo-random rotation, after which
every dimension is near Gaussian, so one quantiser serves any data. Scores are estimated as dot
products, with one more dimension that carries each vector's length for Euclidean distance.
"""

import hashlib
import math
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowrt.document import Vector
from flowrt.store.arrays import Arrays
from flowrt.store.spool import Rows
from flowrt.store.timeline import Numbers

# The Lloyd-Max quantiser of a unit Gaussian.
_THRESHOLD = 0.9816
_LEVELS = np.array([-1.5104, -0.4528, 0.4528, 1.5104], np.float32)
# The root mean square of its error.
_ERROR = 0.36
# An estimate is trusted to within this many standard errors.
_CONFIDENCE = 2.75
# Narrower vectors mix less well, so their errors have longer tails and get more room.
_WELL_MIXED = 384
_BLOCK = 256
_SCANNED_TOGETHER = 64
# faiss divides by the size of a query.
_LEAST_LENGTH = 1e-18


@cache
def _rotation(width: int) -> tuple[Vector, Vector]:
    """Two small cosine transforms whose Kronecker product spans `width` or more.

    The second comes once for each of two rounds and each row, with signs of its own.
    """
    root = math.isqrt(width)
    sides = range(root // 4 * 2 + 2, 2 * root + 3, 2)
    columns = min(sides, key=lambda side: -width % side)
    rows = -(-width // columns)
    # Stored codes depend on these signs, so they come from no library's generator.
    bits = np.frombuffer(hashlib.shake_128(b"flowrt").digest(2 * rows * columns), np.uint8) & 1
    signs = (1 - 2 * bits.astype(np.float32)).reshape(2, rows, columns, 1)
    return _cosine_transform(rows), signs * _cosine_transform(columns)


def _rotated_width(width: int) -> int:
    return math.prod(_rotation(width + 1)[1].shape[1:3])


def _cosine_transform(size: int) -> Vector:
    steps = np.arange(size) + 0.5
    matrix: Vector = (np.cos(np.outer(steps, steps) * np.pi / size) * (2 / size) ** 0.5).astype("f")
    return matrix


def _rotated(vectors: Vector, extra: Vector | float) -> Vector:
    count, width = vectors.shape
    left, rights = _rotation(width + 1)
    grid = np.zeros((count, *rights.shape[1:3]), np.float32)
    flat = grid.reshape(count, -1)
    flat[:, :width], flat[:, width] = vectors, extra
    # With the vectors on the middle axis, a few matrix products transform them all.
    grid = grid.swapaxes(0, 1)
    for right in rights:
        grid = left.dot((grid @ right).reshape(len(left), -1)).reshape(grid.shape)
    return grid.swapaxes(0, 1).reshape(count, -1)


class Probe:
    """A query, made ready once for the codes of all segments."""

    def __init__(self, query: Vector, by_distance: bool) -> None:
        self.query, self.by_distance = query, by_distance

    @cached_property
    def rotated(self) -> Vector:
        rotated: Vector = _rotated(self.query[None], 0.0)[0]
        return rotated


def _gain(spread: float) -> float:
    """The factor by which the quantiser shrinks a Gaussian with this standard deviation."""
    inner, outer = map(float, _LEVELS[2:])
    beyond = math.exp(-((_THRESHOLD / spread) ** 2) / 2)
    return math.sqrt(2 / math.pi) * (inner + (outer - inner) * beyond) / spread


class Codes:
    """`raw` is the stored matrix of codes, which is repacked here for faiss's fast scan."""

    def __init__(self, arrays: Arrays, raw: NDArray[np.uint8]) -> None:
        import faiss

        self._mean = arrays["code_mean"]
        self._scale, self._middle, self._weight, gain = arrays["code_scales"].tolist()
        self._margin = _CONFIDENCE * _ERROR * max(1.0, _WELL_MIXED / len(self._mean)) ** 0.25
        self._origin = _rotated(self._mean[None], -self._weight)[0]
        pairs = _rotated_width(len(self._mean)) // 2
        plain = faiss.IndexPQ(2 * pairs, pairs, 4, faiss.METRIC_INNER_PRODUCT)
        centroids = np.stack([np.tile(_LEVELS, 4), np.repeat(_LEVELS, 4)], 1) / gain
        faiss.copy_array_to_vector(np.tile(centroids.ravel(), pairs), plain.pq.centroids)
        plain.is_trained = True
        plain.add_sa_codes(raw)
        self._index: Any = faiss.IndexPQFastScan(plain, _SCANNED_TOGETHER)
        # It points into `plain`, and only a debugging mode of the scan reads it.
        self._index.orig_codes = None
        self._faiss: Any = faiss

    @staticmethod
    def build(vectors: Rows) -> Arrays:
        blocks = [slice(start, start + _BLOCK) for start in range(0, len(vectors), _BLOCK)]
        sums = [vectors[block].sum(0, dtype=np.float64) for block in blocks]
        mean = (np.sum(sums, 0) / len(vectors)).astype(np.float32)
        centred = (vectors[block] - mean for block in blocks)
        halves = np.concatenate([np.einsum("ij,ij->i", each, each) for each in centred]) / 2
        middle = float(halves.mean(dtype=np.float64))
        weight = math.sqrt(halves.std(dtype=np.float64)) or 1e-15
        extra = (middle - halves) / weight
        # The longest vector sets the scale: a clipped one would be underestimated, and missed.
        size = _rotated_width(len(mean))
        squares = 2 * halves + extra**2
        scale = math.sqrt(squares.max() / size) or 1e-15
        codes = np.empty((len(vectors), (size + 3) // 4), np.uint8)
        levels = np.zeros((_BLOCK, 4 * codes.shape[1]), np.uint8)
        for block in blocks:
            rotated = _rotated(vectors[block] - mean, extra[block])
            rows = levels[: len(rotated)]
            rows[:, :size] = rotated > 0
            for edge in (-_THRESHOLD, _THRESHOLD):
                rows[:, :size] += rotated > edge * scale
            # Gathers the low two bits of four bytes in the top byte.
            codes[block] = rows.view("<u4") * np.uint32(0x01041040) >> 24
        spread = math.sqrt(squares.mean(dtype=np.float64) / size) / scale
        scales = np.array([scale, middle, weight, _gain(max(spread, 0.8))])
        return {"codes": codes, "code_mean": mean, "code_scales": scales}

    def scan(
        self, probe: Probe, count: int, bitmap: NDArray[np.uint8] | None
    ) -> tuple[Numbers, NDArray[np.float64]] | None:
        """The most promising rows, best first, and a closeness that each is unlikely to exceed.

        Closeness is a dot product or, `by_distance`, minus half the squared distance. None for
        a query with no direction, such as all zeros.
        """
        aim = probe.rotated - self._origin if probe.by_distance else probe.rotated
        squared = float(aim.dot(aim))
        if (length := math.sqrt(squared)) < _LEAST_LENGTH:
            return None
        if probe.by_distance:
            shift = -self._middle - (squared - self._weight**2) / 2
        else:
            shift = float(probe.query.dot(self._mean))
        faiss, options = self._faiss, None
        if bitmap is not None:
            selector = faiss.IDSelectorBitmap(bitmap)
            options = faiss.SearchParameters(sel=selector)
        estimates, rows = self._index.search(aim[None], count, params=options)
        estimates, rows = estimates[0], rows[0]
        if rows[-1] < 0:
            estimates, rows = estimates[rows >= 0], rows[rows >= 0]
        bounds = np.multiply(estimates, self._scale, dtype=np.float64)
        bounds += self._margin * length * self._scale + shift
        return rows, bounds

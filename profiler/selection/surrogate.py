"""Guess the times of a family's untried instances from those that were tried.

A Gaussian process on the logarithm of the time, less that of the family's own estimate.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
from numpy.typing import NDArray

Array = NDArray[numpy.floating[Any]]

# Instances this many doublings of a knob apart have little in common.
_REACH = 4.0
# The spread of the logarithms until the times show it: around an estimate, and without one.
_SPREAD = {True: 0.1, False: 0.25}
_WEIGHT_OF_SPREAD = 4
_NOISE = 0.015
# A kernel that spills is many times slower, which says little of the knobs around it.
_WORST = 0.7


class Point:
    """An instance's knobs as coordinates."""

    def __init__(self, knobs: Mapping[str, Any], estimate_us: float | None = None) -> None:
        self.place = dict(pair for item in knobs.items() for pair in _coordinates(*item))
        self.estimate_us = estimate_us


def _coordinates(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """A doubling is one unit away, and so is any other change of a value that is no size."""
    if isinstance(value, tuple):
        for axis, item in enumerate(value):
            yield from _coordinates(f"{name}.{axis}", item)
    elif type(value) in (int, float) and 0 <= value < math.inf:
        yield name, math.log2(value or 0.5)
    else:
        yield f"{name}={value}", 0.5


class Surrogate:
    def __init__(self, points: Sequence[Point], times_us: Sequence[float]) -> None:
        self._points = list(points)
        self._estimates = all(point.estimate_us for point in points)
        errors = numpy.log(times_us) - self._prior(points)
        errors = numpy.minimum(errors, errors[numpy.argmin(times_us)] + _WORST)
        self._mean = float(errors.mean())
        scatter = _WEIGHT_OF_SPREAD * _SPREAD[self._estimates] ** 2 + len(points) * errors.var()
        self._variance = float(scatter / (_WEIGHT_OF_SPREAD + len(points)))
        self._tried = len(points)
        self._weights = self._inverse() @ (errors - self._mean)

    def _prior(self, points: Sequence[Point]) -> Array:
        return numpy.log([(self._estimates and point.estimate_us) or 1 for point in points])

    def _covariance(self, rows: Sequence[Point], columns: Sequence[Point]) -> Array:
        places = [point.place for point in (*rows, *columns)]
        distance = numpy.zeros((len(rows), len(columns)))
        for name in sorted(set().union(*places)):
            axis = numpy.array([place.get(name, 0) for place in places])
            distance += abs(axis[: len(rows), None] - axis[len(rows) :])
        return self._variance * numpy.exp(-distance / _REACH)

    def _inverse(self) -> Array:
        noise = _NOISE**2 * numpy.eye(len(self._points))
        self._precision = numpy.linalg.inv(self._covariance(self._points, self._points) + noise)
        return self._precision

    def expect(self, point: Point) -> None:
        """This one will be tried, so there is less to learn from those near it."""
        self._points.append(point)
        self._inverse()

    def hopes(self, points: Sequence[Point], daring: float) -> Array:
        """The logarithm of each one's time, were it `daring` deviations better than guessed."""
        covariance = self._covariance(points, self._points)
        guess = self._prior(points) + self._mean + covariance[:, : self._tried] @ self._weights
        explained = ((covariance @ self._precision) * covariance).sum(axis=1)
        return guess - daring * numpy.sqrt(numpy.maximum(self._variance - explained, 0))

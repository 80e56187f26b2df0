"""What `--split-k` asks of one instance on one problem."""

import copy
from collections.abc import Collection
from typing import NamedTuple

from ckprof.instances import Instance, Splitting, Target
from ckprof.ops import Problem

_SWEPT_FACTORS = (1, 2, 4, 8, 16, 32, 64, 128)
_RATIOS = (1 / 2, 3 / 4, 4 / 3, 2)


class Choice(NamedTuple):
    """The instance at one factor, which it chose itself if `auto`."""

    instance: Instance
    factor: int = 1
    auto: bool = False
    why_not: str | None = None


def split_choices(
    whole: Instance,
    problem: Problem,
    target: Target,
    asked: int | str,
    max_workspace: int | None,
    also: Collection[int] = (),
) -> list[Choice]:
    """`asked` is a factor, `auto` or `all`. An instance's own choice keeps to `max_workspace`.

    Unless a factor is asked for, those in `also` are added where they have work.
    """
    declined = whole.why_not(problem, target)
    splitting = None if declined or problem.direction == "fwd" else whole.splitting(problem, target)
    if splitting is None:
        factor = asked if isinstance(asked, int) else 1
        unable = "it does not split its sums" if factor > 1 else None
        return [Choice(whole, factor, why_not=declined or unable)]
    if not isinstance(splitting, Splitting) or min(splitting.auto, splitting.most) < 1:
        raise TypeError(f"splitting must return None or a positive Splitting, not {splitting!r}")
    if isinstance(asked, int):
        return [Choice(_split(whole, asked), asked)]
    auto = splitting.auto
    while auto > 1 and max_workspace is not None:
        if _split(whole, auto).workspace_bytes(problem, target) <= max_workspace:
            break
        auto = auto * 3 // 4
    more = (*(_SWEPT_FACTORS if asked == "all" else ()), *also)
    swept = [factor for factor in more if factor <= splitting.most]
    return [Choice(_split(whole, k), k, k == auto) for k in dict.fromkeys([auto, *swept])]


def factors_near(factor: int, splitting: Splitting) -> list[int]:
    """What tuning may try after this factor."""
    near = (factor - 1, factor + 1, *(round(factor * ratio) for ratio in _RATIOS))
    return [k for k in dict.fromkeys(near) if k != factor and 1 <= k <= splitting.most]


def _split(whole: Instance, factor: int) -> Instance:
    """Split a copy, because a plugin's `with_split` may change its object and return that."""
    instance = copy.copy(whole).with_split(factor)
    if not isinstance(instance, Instance):
        raise TypeError(f"with_split must return an Instance, not {instance!r}")
    return instance

"""Stream-K: tiles are laid end to end, and each program takes an equal share of their steps."""

from typing import NamedTuple

from ckprof.instances.planning.tiling import cdiv

# With this many waves of tiles, a ragged last one no longer matters.
_STREAMED_WAVES = 4


class Shares(NamedTuple):
    """The first `cut_tiles` are shared out, `share` steps to a program. The others go whole."""

    programs: int
    tiles: int
    steps: int
    cut_tiles: int
    share: int


def shares_of(tiles: int, steps: int, slots: int, shortest: int, persistent: bool) -> Shares:
    """`slots` programs run at once, and none takes fewer steps than `shortest`.

    `persistent` programs go on to whole tiles, so only those of a ragged last wave are cut.
    """
    cut = tiles % slots if persistent else tiles * (tiles < _STREAMED_WAVES * slots)
    share = max(cdiv(cut * steps, slots), shortest)
    if not cut or share == steps:
        return Shares(min(tiles, slots) if persistent else tiles, tiles, steps, 0, steps)
    if not persistent:
        return Shares(cdiv(tiles * steps, share), tiles, steps, tiles, share)
    # A share that divides the reduction spares each program a second piece, and its hand-over.
    even = (size for size in range(share, share + share // 8 + 1) if steps % size == 0)
    share = next(even, share)
    programs = slots if tiles > slots else cdiv(cut * steps, share)
    return Shares(programs, tiles, steps, cut if share < steps else 0, share)

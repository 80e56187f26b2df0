"""Which program computes which steps of which tile.

Programs are persistent. The first `cut_tiles` tiles are laid end to end and every program takes
an equal `share` of their reduction steps (stream-K). The other tiles are dealt out whole.
"""

from dataclasses import dataclass

from ckprof.instances.tiling import cdiv


@dataclass(frozen=True)
class Plan:
    programs: int
    tiles: int
    steps: int
    cut_tiles: int = 0
    share: int = 0


def plan(tiles: int, steps: int, slots: int, stream_k: int) -> Plan:
    """`slots` programs run at once; a tile is cut no finer than into `stream_k` pieces."""
    ragged = tiles % slots
    share = max(cdiv(ragged * steps, slots), cdiv(steps, stream_k))
    if not ragged or share == steps:
        return Plan(min(tiles, slots), tiles, steps)
    # A share that divides the reduction spares each program a second piece, and its hand-over.
    even = (size for size in range(share, share + share // 8 + 1) if steps % size == 0)
    share = next(even, share)
    programs = slots if tiles > slots else cdiv(ragged * steps, share)
    return Plan(programs, tiles, steps, ragged if share < steps else 0, share)

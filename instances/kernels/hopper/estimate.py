"""A rough time for the Hopper kernel. It only decides which instances tuning tries first."""

from math import gcd, sqrt
from typing import NamedTuple

from ckprof.instances.core.arguments import ROW_BYTES
from ckprof.instances.planning.packing import VECTOR_BYTES
from ckprof.instances.planning.tiling import cdiv


class Costs(NamedTuple):
    """Of an H100, in a multiprocessor's cycles unless the name gives a unit."""

    launch_us: float = 5.9
    further_kernel_us: float = 2.7
    join_us: float = 3.6
    cycles_per_us: float = 1690
    memory_bytes_per_us: float = 3.2e6
    l2_bytes_per_us: float = 12e6
    step: float = 10
    load_latency: float = 1230
    tiled_byte: float = 0.01
    im2col_byte: float = 0.013
    gather_byte: float = 0.045
    outside_row: float = 5
    tile: float = 105
    stored_element: float = 0.08
    joined_element: float = 0.1
    # The share of a tile's stores that another stream's multiplies do not hide.
    unhidden: float = 0.25


class Step(NamedTuple):
    """It multiplies `rows` x `columns` over `depth_bytes`. `loader` is a kind of `Loader`.

    `outside` rows of the plain operand's box lie beyond the tensor. TMA is slow to fill them.
    """

    rows: int
    columns: int
    depth_bytes: int
    loader: str
    gathered_bytes: float
    plain_bytes: float
    outside: float = 0
    copy_bytes: int = VECTOR_BYTES


class Load(NamedTuple):
    """The busiest multiprocessor has `tiles` and `steps`, and the whole device `all_steps`.

    `streams` of tiles share a multiprocessor, each with `warps`, and have `stages` between them.
    A tile's sums are joined from `parts`. `further` has the bytes that each other kernel moves.
    """

    step: Step
    tiles: int
    steps: int
    all_steps: int
    stages: int
    streams: int
    warps: int
    necessary_bytes: int
    further: tuple[int, ...]
    parts: int = 1


def outside_rows(size: int, tile: int, programs: int) -> float:
    """In the mean, for the program that meets the last tile most often."""
    tiles = cdiv(size, tile)
    return (tiles * tile - size) * gcd(tiles, programs) / tiles


def time_us(load: Load, costs: Costs = Costs()) -> float:  # noqa: B008
    step, elements = load.step, load.step.rows * load.step.columns
    store = costs.tile + costs.stored_element * elements * sqrt(4 / load.warps)
    main, stores = load.steps * _cycles(step, load.stages, costs), (load.tiles - 1) * store
    busy = main + stores
    if load.streams > 1:
        busy = max(main + costs.unhidden * stores, busy / 2)
    loop_us = _slowest(
        busy / costs.cycles_per_us,
        load.all_steps * (step.gathered_bytes + step.plain_bytes) / costs.l2_bytes_per_us,
        load.necessary_bytes / costs.memory_bytes_per_us,
    )
    last = store + costs.joined_element * (load.parts - 1) * elements
    further = (costs.further_kernel_us + n / costs.memory_bytes_per_us for n in load.further if n)
    fixed_us = costs.launch_us + costs.join_us * (load.parts > 1)
    return fixed_us + loop_us + last / costs.cycles_per_us + sum(further)


def _cycles(step: Step, stages: int, costs: Costs) -> float:
    # An instruction takes 64 rows and 32 bytes. With few columns, reading its operands limits it.
    instructions = step.rows / 64 * step.depth_bytes / 32
    multiply = instructions * max(step.columns / 2, 16 + step.columns / 4)
    gather_byte = costs.gather_byte * sqrt(VECTOR_BYTES / step.copy_bytes)
    byte = {"gather": gather_byte, "im2col": costs.im2col_byte}.get(step.loader, costs.tiled_byte)
    fill = step.gathered_bytes * byte + step.plain_bytes * costs.tiled_byte
    fill += costs.outside_row * step.outside * step.depth_bytes / ROW_BYTES
    return costs.step + _slowest(multiply, fill, costs.load_latency / (stages - 1))


def _slowest(*times: float) -> float:
    """A soft maximum: work that overlaps still gets in each other's way."""
    return sum(time**4 for time in times) ** (1 / 4)

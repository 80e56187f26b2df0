"""The policies that are compiled into the Hopper kernel. A family chooses their values."""

from typing import NamedTuple


class Stage(NamedTuple):
    """An operand's part of a stage of the ring: `rows` x `width` elements, or `bytes`.

    It lies in blocks of at most 128 bytes of each row. The next stage's is `pitch` bytes on.
    If it lies `across`, its rows are the reduction.
    """

    rows: int
    width: int
    bytes: int
    pitch: int
    across: bool = False


class Loader(NamedTuple):
    """How the producer loads the gathered operand. The plain one comes by TMA, unless the weight
    gradient `gathers_plain`. A filter's taps follow along `tap_axis` of w's descriptor.

    `kind` is "tiled" (TMA, where the im2col matrix is the tensor itself), "im2col" (TMA's im2col
    mode) or "gather" (cp.async, `copy_bytes` at a time). With `shares_windows`, one thread works
    out a row's window for all that copy it. With `keeps_plain`, w may stay in the ring. With a
    `long_filter`, the gather compares positions instead of testing a padding mask.
    The producer's `threads` all work if either operand is gathered.
    """

    kind: str
    threads: bool
    registers: int
    copy_bytes: int = 16
    shares_windows: bool = False
    keeps_plain: bool = False
    long_filter: bool = False
    tap_axis: int = 2
    gathers_plain: bool = False


class Mma(NamedTuple):
    """The accumulators are `blocks` x `chunks` tensors of `rows` x `chunk`.

    `ptx` is one step's multiplies, or empty for Gluon's. With `swap`, the accumulators are the
    result transposed. Matrix units neither transpose nor round an operand of 32 bits. Where one
    needs that, the left operand goes through `registers`, and the right through a `scratch` copy.
    """

    rows: int
    chunk: int
    blocks: int = 1
    chunks: int = 1
    ptx: str = ""
    swap: bool = False
    registers: bool = False
    scratch: bool = False


class Epilogue(NamedTuple):
    """Results leave in slabs of `slab_columns`, through shared memory.

    TMA writes them from `tma_buffers` in turn. With none, threads store `vector` elements each.
    A strided data gradient `scatters` its rows.
    """

    slab_columns: int
    vector: int
    tma_buffers: int = 0
    scatters: bool = False


class Tuning(NamedTuple):
    """A tile is `rows` x `columns`, and a step `depth`. `vector` elements are 16 bytes.

    A `stage` holds the gathered operand and the plain one.
    Tiles are `layered` by the data gradient's phases, or by the weight gradient's parts. `halo`
    taps share each load of x. `teams` of consumer warps take tiles in turns. A step takes
    a stage for each of the operands' `planes`.
    """

    direction: str
    rows: int
    columns: int
    depth: int
    vector: int
    stages: int
    stage: tuple[Stage, Stage]
    loader: Loader
    mma: Mma
    epilogue: Epilogue
    consumer_registers: int
    layered: bool = False
    halo: int = 1
    teams: int = 1
    planes: int = 1

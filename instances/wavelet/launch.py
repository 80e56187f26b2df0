"""The host's half of WAVELET: descriptors for the copy engine, and the kernel's arguments."""

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ckprof.instances.algorithm import Operands
from ckprof.instances.calls import KernelCall, Multiple
from ckprof.instances.im2col import divisor, geometry_of
from ckprof.instances.wavelet.algorithm import ELEMENT_BYTES, LOAD_VECTOR, Wavelet
from ckprof.instances.wavelet.kernel import Schedule, Sizes, Tuning, wavelet_forward
from ckprof.instances.wavelet.schedule import Plan
from ckprof.ops import Problem


def forward_call(
    algorithm: Wavelet, problem: Problem, plan: Plan, operands: Operands
) -> KernelCall:
    rows, columns, depth = algorithm.tile
    x, w, y, workspace = operands
    x_strides, w_strides, y_strides = (tensor.strides for tensor in problem.tensors)
    if not algorithm.gathers:
        shape = (problem.G, problem.pixels, problem.C)
        x = _matrices(x, shape, (x_strides[1], x_strides[-1]), (rows, depth))
    shape = (problem.G, problem.K, problem.taps * problem.C)
    w = _matrices(w, shape, (w_strides[0], w_strides[1]), (columns, depth))
    if algorithm.store_vector == 8:
        shape = (problem.G, problem.pixels, problem.K)
        y = _matrices(y, shape, (y_strides[1], y_strides[-1]), (rows, algorithm.slab_columns))
    sizes = Sizes(
        Multiple(problem.K, algorithm.store_vector),
        tap_vectors=divisor(problem.C // LOAD_VECTOR),
        column_tiles=divisor(plan.column_tiles),
        groups=divisor(problem.G),
        y_group_pitch=Multiple(y_strides[1], algorithm.store_vector),
        y_row_pitch=Multiple(y_strides[-1], algorithm.store_vector),
    )
    schedule = Schedule(
        plan.tiles,
        divisor(plan.steps),
        plan.cut_tiles,
        divisor(plan.share or plan.steps),
        partials=workspace[: workspace.numel() // 4 * 4].view(torch.float32),
        # Each launch leaves these counters at zero, as it found them.
        arrivals=torch.zeros(plan.cut_tiles, dtype=torch.int32, device=workspace.device),
    )
    tuning = Tuning(
        *algorithm.tile,
        stages=algorithm.stages,
        gathers=algorithm.gathers,
        store_vector=algorithm.store_vector,
        slab_columns=algorithm.slab_columns,
        slab_buffers=algorithm.slab_buffers,
        stream_k=algorithm.stream_k > 1,
        load_registers=algorithm.load_registers,
    )
    geometry = geometry_of(problem, LOAD_VECTOR, algorithm.specialization)
    return KernelCall(
        wavelet_forward,
        plan.programs,
        (x, w, y, geometry, sizes, schedule, Tuning(*map(gl.constexpr, tuning))),
        {"num_warps": algorithm.warps, "maxnreg": algorithm.entry_registers},
    )


def _matrices(
    tensor: torch.Tensor,
    shape: tuple[int, int, int],
    pitches: tuple[int, int],
    box: tuple[int, int],
) -> TensorDescriptor:
    """One matrix for each group. The copy engine reads zeros past an edge, and writes nothing."""
    layout = gl.NVMMASharedLayout(min(128, box[1] * ELEMENT_BYTES), 8 * ELEMENT_BYTES, rank=3)
    return TensorDescriptor(tensor, list(shape), [*pitches, 1], [1, *box], layout)

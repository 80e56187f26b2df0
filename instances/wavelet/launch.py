"""The host's half of WAVELET: descriptors for the copy engine, and the kernel's arguments."""

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ckprof.instances.algorithm import Operands
from ckprof.instances.calls import KernelCall
from ckprof.instances.fusion import fusion_of
from ckprof.instances.im2col import divisor, geometry_of
from ckprof.instances.packing import VECTOR_BYTES
from ckprof.instances.pixels import pixels_of
from ckprof.instances.target import Target
from ckprof.instances.wavelet.algorithm import Budget, Wavelet
from ckprof.instances.wavelet.kernel import Sizes, Tuning, wavelet_forward
from ckprof.instances.wavelet.pieces import Schedule
from ckprof.instances.wavelet.stores import Output
from ckprof.ops import Problem


def forward_call(
    algorithm: Wavelet, problem: Problem, inner: Problem, target: Target, operands: Operands
) -> KernelCall:
    """x and w are laid out as `inner` says, and y as `problem` does."""
    rows, columns, depth = algorithm.tile
    budget, plan = Budget(algorithm, problem.signature), algorithm.plan(inner, target)
    x, w, y, workspace, extras, _ = operands
    vector = VECTOR_BYTES // x.itemsize
    x_strides, w_strides, _ = (tensor.strides for tensor in inner.tensors)
    if not algorithm.gathers:
        shape = (inner.G, inner.pixels, inner.C)
        x = _matrices(x, shape, (x_strides[1], x_strides[-1]), (rows, depth))
    shape = (inner.G, inner.K, inner.taps * inner.C)
    w = _matrices(w, shape, (w_strides[0], w_strides[1]), (columns, depth))
    store_vector = algorithm.store_vector(problem)
    writes = problem.signature.channels_last and store_vector * y.itemsize == VECTOR_BYTES
    if writes:
        shape, y_strides = (problem.G, problem.pixels, problem.K), problem.tensors[2].strides
        y = _matrices(y, shape, (y_strides[1], y_strides[-1]), (rows, budget.slab_columns))
    sums = torch.int32 if problem.dtype == "int8" else torch.float32
    schedule = Schedule(
        plan.tiles,
        divisor(plan.steps),
        plan.cut_tiles,
        divisor(plan.share or plan.steps),
        partials=workspace[: workspace.numel() // 4 * 4].view(sums),
        # Each launch leaves these counters at zero, as it found them.
        arrivals=torch.zeros(plan.cut_tiles, dtype=torch.int32, device=workspace.device),
        stream_k=gl.constexpr(algorithm.stream_k > 1),
    )
    slabs = (writes, store_vector, budget.slab_columns, budget.slab_buffers if writes else 1)
    tuning = Tuning(
        *algorithm.tile,
        vector=vector,
        stages=algorithm.stages,
        gathers=algorithm.gathers,
        load_registers=budget.load_registers,
    )
    outputs = pixels_of(problem.tensors[2], problem.signature.channels_last, store_vector)
    return KernelCall(
        wavelet_forward,
        plan.programs,
        (
            *(x, w, y),
            geometry_of(inner, vector, algorithm.specialization),
            Sizes(*map(divisor, (inner.C // vector, plan.column_tiles, inner.G))),
            schedule,
            Output(outputs, *map(gl.constexpr, slabs)),
            fusion_of(problem, target, extras),
            Tuning(*map(gl.constexpr, tuning)),
        ),
        {"num_warps": algorithm.warps, "maxnreg": budget.entry_registers},
    )


def _matrices(
    tensor: torch.Tensor,
    shape: tuple[int, int, int],
    pitches: tuple[int, int],
    box: tuple[int, int],
) -> TensorDescriptor:
    """One matrix for each group. The copy engine reads zeros past an edge, and writes nothing."""
    size = tensor.itemsize
    layout = gl.NVMMASharedLayout(min(128, box[1] * size), 8 * size, rank=3)
    return TensorDescriptor(tensor, list(shape), [*pitches, 1], [1, *box], layout)

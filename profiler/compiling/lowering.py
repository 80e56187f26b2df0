"""Make Inductor's code call a winner directly.

As an operator that Inductor does not know, it would go through torch's dispatcher and back into
Python at each call, which costs the host more than the launch.
"""

from collections.abc import Sequence
from typing import Any

from torch._inductor import ir, lowering
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.virtualized import V

from ckprof.profiler.compiling.matching import value_of
from ckprof.profiler.serving.operator import run, run_into


def _lowered(operands: Sequence[Any], winner: str, graphed: bool = False) -> Any:
    """The operator's tag has already laid the operands out."""
    if V.graph.cpp_wrapper or V.graph.fx_wrapper:
        return lowering.fallback_handler(run, add_to_fallback_set=False)(operands, winner, graphed)
    like = value_of(V.graph.current_node)
    sizes, strides = map(ir.convert_shape_to_inductor, (like.shape, like.stride()))
    call = ir.ExternKernelOut(
        ir.FixedLayout(like.device, like.dtype, sizes, strides),
        [ir.ExternKernel.realize_input(operand) for operand in operands],
        kwargs={"winner": winner, "graphed": graphed},
        python_kernel_name="extern_kernels.ckprof_run",
    )
    return ir.TensorBox.create(call)


def teach_inductor() -> None:
    """Code from Inductor's cache needs this too."""
    extern_kernels.ckprof_run = run_into  # type: ignore[attr-defined]
    lowering.add_needs_realized_inputs(run)
    lowering.register_lowering(run, type_promotion_kind=None)(_lowered)

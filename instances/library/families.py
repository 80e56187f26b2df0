"""Every kernel family, by name. A new family adds one line here."""

import importlib
from types import ModuleType

from ckprof.instances.core.algorithm import Algorithm
from ckprof.instances.kernels.cpu.algorithm import CpuDepthwise, CpuIm2col, CpuPointwise, CpuTaps
from ckprof.instances.kernels.depthwise.algorithm import Depthwise
from ckprof.instances.kernels.depthwise.blocked.algorithm import BlockedDepthwise
from ckprof.instances.kernels.depthwise.toeplitz.algorithm import ToeplitzDepthwise
from ckprof.instances.kernels.direct.algorithm import Direct, GeneralDepthwise
from ckprof.instances.kernels.gemm.algorithm import Gemm, LargeGemm
from ckprof.instances.kernels.gemm.dual import DualGemm
from ckprof.instances.kernels.gemm.merged import MergedGroups
from ckprof.instances.kernels.gemm.packed import PackedGemm
from ckprof.instances.kernels.hopper.fitted.algorithm import Fitted
from ckprof.instances.kernels.hopper.wavelet.algorithm import Wavelet

_ALGORITHMS: tuple[type[Algorithm], ...] = (
    Gemm,
    LargeGemm,
    PackedGemm,
    DualGemm,
    Wavelet,
    Fitted,
    MergedGroups,
    Depthwise,
    BlockedDepthwise,
    ToeplitzDepthwise,
    GeneralDepthwise,
    Direct,
    CpuIm2col,
    CpuTaps,
    CpuPointwise,
    CpuDepthwise,
)

FAMILIES = {algorithm.family: algorithm for algorithm in _ALGORITHMS}


def entry_of(algorithm: Algorithm) -> ModuleType:
    """The module `calls` beside the algorithm's. It joins the knobs to the kernels, and is
    imported only now because it needs torch and Triton."""
    folder = FAMILIES[algorithm.family].__module__.rpartition(".")[0]
    return importlib.import_module(f"{folder}.calls")

"""Every kernel family, by name. A new family adds one line here."""

from ckprof.instances.algorithm import Algorithm
from ckprof.instances.cpu.algorithm import CpuDepthwise, CpuIm2col, CpuPointwise, CpuTaps
from ckprof.instances.depthwise.algorithm import Depthwise
from ckprof.instances.direct.algorithm import Direct, GeneralDepthwise
from ckprof.instances.gemm.algorithm import Gemm, LargeGemm
from ckprof.instances.hopper.fitted.algorithm import Fitted
from ckprof.instances.hopper.wavelet.algorithm import Wavelet
from ckprof.instances.merged.algorithm import MergedGroups

_ALGORITHMS: tuple[type[Algorithm], ...] = (
    Gemm,
    LargeGemm,
    Wavelet,
    Fitted,
    MergedGroups,
    Depthwise,
    GeneralDepthwise,
    Direct,
    CpuIm2col,
    CpuTaps,
    CpuPointwise,
    CpuDepthwise,
)

FAMILIES = {algorithm.family: algorithm for algorithm in _ALGORITHMS}

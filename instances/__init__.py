"""How a convolution is computed: the instance contract, the builder and the registry.

Importing this package imports neither torch nor Triton; a family loads them when it is bound.
"""

from ckprof.instances.core.algorithm import Algorithm
from ckprof.instances.core.contract import Instance, Launch, Splitting
from ckprof.instances.core.target import Target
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
from ckprof.instances.library.builder import BuiltInstance, build, by_name
from ckprof.instances.library.plugins import register

__all__ = [
    "Algorithm",
    "BlockedDepthwise",
    "BuiltInstance",
    "Depthwise",
    "Direct",
    "DualGemm",
    "Fitted",
    "Gemm",
    "GeneralDepthwise",
    "Instance",
    "LargeGemm",
    "Launch",
    "MergedGroups",
    "PackedGemm",
    "Splitting",
    "Target",
    "ToeplitzDepthwise",
    "Wavelet",
    "build",
    "by_name",
    "register",
]

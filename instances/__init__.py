"""How a convolution is computed: the instance contract, the builder and the registry.

Importing this package imports neither torch nor Triton; a family loads them when it is bound.
"""

from ckprof.instances.algorithm import Algorithm
from ckprof.instances.builder import BuiltInstance, build, by_name
from ckprof.instances.contract import Instance, Launch, Splitting
from ckprof.instances.depthwise.algorithm import Depthwise
from ckprof.instances.direct.algorithm import Direct, GeneralDepthwise
from ckprof.instances.gemm.algorithm import Gemm, LargeGemm
from ckprof.instances.hopper.fitted.algorithm import Fitted
from ckprof.instances.hopper.wavelet.algorithm import Wavelet
from ckprof.instances.merged.algorithm import MergedGroups
from ckprof.instances.plugins import register
from ckprof.instances.target import Target

__all__ = [
    "Algorithm",
    "BuiltInstance",
    "Depthwise",
    "Direct",
    "Fitted",
    "Gemm",
    "GeneralDepthwise",
    "Instance",
    "LargeGemm",
    "Launch",
    "MergedGroups",
    "Splitting",
    "Target",
    "Wavelet",
    "build",
    "by_name",
    "register",
]

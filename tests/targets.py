"""The devices that kernels are compiled for."""

from ckprof.instances.core.target import TARGETS

H100 = TARGETS["sm_90"]

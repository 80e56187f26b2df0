"""The device that a worker measures on: opening it, its memory, and whether it is throttled."""

import contextlib
import importlib.metadata
import importlib.util
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import pynvml
import torch

from ckprof.instances.core.target import target_of
from ckprof.ops import InputError

# NVML's reasons for a lowered clock: power cap, hardware slowdown, two thermal ones, power brake.
_THROTTLED = 0x04 | 0x08 | 0x20 | 0x40 | 0x80
# The second is the first's older name, which NVIDIA is removing.
_REASON_QUERIES = (
    "nvmlDeviceGetCurrentClocksEventReasons",
    "nvmlDeviceGetCurrentClocksThrottleReasons",
)
_USUAL_CPU_CACHE_BYTES = 32 * 2**20


class Device:
    """`request` is a `--device` value."""

    def __init__(self, request: str) -> None:
        if request == "auto":
            request = "cuda" if torch.cuda.is_available() else "cpu"
        self.name = request
        if request.startswith("cuda"):
            _check_gpu(request)
            self.torch = torch.device("cuda", torch.device(request).index or 0)
            torch.cuda.set_device(self.torch)
        else:
            self.torch = torch.device("cpu")
        if request != "cpu" and not importlib.util.find_spec("triton"):
            raise InputError(f"--device {request} needs Triton; install it, or use --device cpu")
        self.target = target_of(self.torch)

    def synchronize(self) -> None:
        """Wait for every stream."""
        if self.target.is_gpu:
            torch.cuda.synchronize()

    def free_bytes(self) -> int:
        if not self.target.is_gpu:
            return psutil.virtual_memory().available
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached

    @cached_property
    def cache_bytes(self) -> int:
        """The size of the last cache before memory."""
        if self.target.is_gpu:
            return torch.cuda.get_device_properties(self.torch).L2_cache_size
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        kibibytes = (int(path.read_text().strip().removesuffix("K")) for path in sizes)
        return 1024 * max(kibibytes, default=0) or _USUAL_CPU_CACHE_BYTES

    @property
    def has_untested_triton(self) -> bool:
        if not self.target.is_gpu:
            return False
        from ckprof.instances.runtime import releases

        return releases.RELEASE not in releases.TESTED

    def versions(self) -> str:
        found = {"ckprof": importlib.metadata.version("ckprof"), "torch": str(torch.__version__)}
        if self.target.kind != "cpu":
            found["triton"] = importlib.import_module("triton").__version__
        if self.target.is_gpu:
            library = "cudnn" if self.target.kind == "cuda" else "miopen"
            found[library] = str(torch.backends.cudnn.version())
        if self._nvml:
            found["driver"] = pynvml.nvmlSystemGetDriverVersion()
        return " ".join(f"{name}={version}" for name, version in found.items())

    def throttled(self) -> bool:
        for query in _REASON_QUERIES if self._nvml else ():
            # The bindings or the driver may lack either one.
            with contextlib.suppress(AttributeError, pynvml.NVMLError):
                return bool(getattr(pynvml, query)(self._nvml) & _THROTTLED)
        return False

    @cached_property
    def _nvml(self) -> Any:
        if self.target.kind != "cuda":
            return None
        try:
            pynvml.nvmlInit()
            uuid = torch.cuda.get_device_properties(self.torch).uuid
            return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except pynvml.NVMLError:
            return None


def _check_gpu(request: str) -> None:
    if not torch.cuda.is_available():
        raise InputError(
            f"--device {request}: torch {torch.__version__} sees no GPU; use --device cpu or auto"
        )
    count = torch.cuda.device_count()
    if int(request.partition(":")[2] or 0) >= count:
        raise InputError(f"--device {request}: there are only {count} GPUs, numbered from 0")

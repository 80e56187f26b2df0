"""What an instance needs to know about a device, in a form that needs no device."""

import functools
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import torch

# The 32-bit registers of one multiprocessor.
REGISTERS = 65536


@dataclass(frozen=True)
class Target:
    """`name` is the model, and `arch` the compiler's name for it: `sm_90`, `gfx942`."""

    kind: Literal["cuda", "hip", "cpu", "interpreter"]
    name: str
    arch: str = ""
    multiprocessors: int = 0
    shared_bytes: int = 0

    @property
    def is_gpu(self) -> bool:
        return self.kind in ("cuda", "hip")

    @property
    def capability(self) -> int:
        """NVIDIA's number, such as 90. It is 0 for any other device."""
        return int(self.arch.removeprefix("sm_")) if self.kind == "cuda" else 0

    @property
    def warp_threads(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32


INTERPRETER = Target("interpreter", "Triton interpreter")
# A card of each architecture that the kernels are compiled for.
TARGETS = {
    target.arch: target
    for target in (
        Target("cuda", "H100", "sm_90", 132, 227 * 1024),
        Target("cuda", "A100", "sm_80", 108, 163 * 1024),
        Target("cuda", "L40S", "sm_89", 142, 99 * 1024),
        Target("cuda", "B200", "sm_100", 148, 227 * 1024),
        Target("cuda", "RTX 5090", "sm_120", 170, 99 * 1024),
        Target("hip", "MI300X", "gfx942", 304, 64 * 1024),
        Target("hip", "MI355X", "gfx950", 256, 160 * 1024),
        Target("hip", "RX 9070 XT", "gfx1201", 32, 64 * 1024),
    )
}


@functools.cache
def target_of(device: "torch.device") -> Target:
    import torch

    if device.type == "cpu":
        return INTERPRETER if os.environ.get("TRITON_INTERPRET") == "1" else _cpu()
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch = card.gcnArchName.split(":")[0]
        return Target(
            "hip", card.name, arch, card.multi_processor_count, card.shared_memory_per_block
        )
    arch = f"sm_{card.major}{card.minor}"
    return Target(
        "cuda", card.name, arch, card.multi_processor_count, card.shared_memory_per_block_optin
    )


def _cpu() -> Target:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return Target("cpu", f"CPU: {models[0] if models else platform.machine()}")

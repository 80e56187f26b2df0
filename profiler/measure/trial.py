"""One instance bound to a problem's buffers: the launch that is both checked and timed."""

from ckprof.instances import Instance
from ckprof.instances.vendor import Vendor
from ckprof.ops import Problem
from ckprof.ops.data import Inputs
from ckprof.profiler.measure.buffers import POISON, Buffers, Guarded
from ckprof.profiler.measure.device import Device
from ckprof.profiler.measure.outcomes import Failure


class Trial:
    def __init__(
        self, instance: Instance, problem: Problem, buffers: Buffers, device: Device
    ) -> None:
        self.instance = instance
        self.is_vendor = isinstance(instance, Vendor)
        if reason := instance.why_not(problem, device.target):
            if self.is_vendor:
                raise Failure("unsupported", reason)
            raise Failure("crashed", f"it accepted the problem, then declined it: {reason}")
        self.buffers = buffers
        self._device = device
        self._workspace = Guarded(instance.workspace_bytes(problem, device.target), device.torch)
        x, w, y, *extras = buffers.views()
        workspace = self._workspace.bytes
        self.launch = instance.prepare(problem, x, w, y, extras=tuple(extras), workspace=workspace)

    def load(self, inputs: Inputs, poison: int = POISON) -> None:
        self.buffers.fill(inputs, self._workspace, poison)
        self._device.synchronize()

    def run(self, inputs: Inputs, poison: int = POISON) -> None:
        """Compute the result from `inputs`, starting from poison, and wait for every stream."""
        self.load(inputs, poison)
        result = self.launch()
        if self.is_vendor:
            self.buffers.result.copy_(result)  # type: ignore[arg-type]
        self._device.synchronize()

    def damage(self, inputs: Inputs) -> str | None:
        return self.buffers.damage(inputs, self._workspace)

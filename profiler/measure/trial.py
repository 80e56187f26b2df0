"""One instance bound to a problem's buffers: the launch that is both checked and timed."""

from ckprof.instances import Instance
from ckprof.instances.vendor import Vendor
from ckprof.ops import Problem
from ckprof.ops.data import Inputs
from ckprof.profiler.measure.buffers import Buffers, Guarded
from ckprof.profiler.measure.device import Device
from ckprof.profiler.measure.outcomes import Failure


class Trial:
    def __init__(
        self, instance: Instance, problem: Problem, buffers: Buffers, device: Device
    ) -> None:
        if reason := instance.why_not(problem, device.target):
            raise Failure("crashed", f"it accepted the problem, then declined it: {reason}")
        self.instance = instance
        self.is_vendor = isinstance(instance, Vendor)
        self.buffers = buffers
        self._device = device
        self._workspace = Guarded(instance.workspace_bytes(problem, device.target), device.torch)
        x, w, y = buffers.views()
        self.launch = instance.prepare(problem, x, w, y, extras=(), workspace=self._workspace.bytes)

    def load(self, inputs: Inputs) -> None:
        self.buffers.fill(inputs, self._workspace)
        self._device.synchronize()

    def run(self, inputs: Inputs) -> None:
        """Compute y from `inputs`, starting from poison, and wait for every stream."""
        self.load(inputs)
        result = self.launch()
        if self.is_vendor:
            self.buffers.y.copy_(result)  # type: ignore[arg-type]
        self._device.synchronize()

    def damage(self, inputs: Inputs) -> str | None:
        return self.buffers.damage(inputs, self._workspace)

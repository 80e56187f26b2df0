"""One instance bound to a problem's buffers: the launch that is both checked and timed."""

from torch import Tensor

from ckprof.instances import Instance
from ckprof.instances.kernels.vendor import Vendor
from ckprof.instances.runtime.plan import Bound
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

    def load(self, inputs: Inputs, poison: int = POISON, stale: bool = False) -> None:
        """With `stale`, the workspace keeps what the last launch left in it."""
        self.buffers.fill(inputs, poison)
        self._workspace.poison(None if stale else poison)
        self._fence()

    @property
    def keeps_to_stream(self) -> bool:
        """A plan does, so the host need not wait for it. A plugin may use any stream."""
        return isinstance(self.launch, Bound)

    def run(self, inputs: Inputs) -> None:
        """Compute the result from `inputs`, starting from poison, and wait for every stream."""
        self.start(inputs)
        self._device.synchronize()

    def start(self, inputs: Inputs, poison: int = POISON, stale: bool = False) -> None:
        """As `run`, for a caller that next reads the result on the current stream."""
        self.load(inputs, poison, stale)
        result = self.launch()
        if self.is_vendor:
            self.buffers.result.copy_(result)  # type: ignore[arg-type]
        self._fence()

    def _fence(self) -> None:
        if not self.keeps_to_stream:
            self._device.synchronize()

    def wipe(self, warm: bool) -> None:
        self.buffers.wipe(self._workspace, warm)

    def damage(self, inputs: Inputs) -> Tensor:
        return self.buffers.damage(inputs, self._workspace)

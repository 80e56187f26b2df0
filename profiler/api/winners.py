"""`best_instance`: from a table of results to a kernel that runs on the caller's tensors."""

import itertools
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas
import torch
from torch import Tensor

from ckprof.instances import Instance, Launch, Target, by_name
from ckprof.instances.core.contract import Splitting
from ckprof.instances.core.target import target_of
from ckprof.instances.library import plugins
from ckprof.instances.library.families import FAMILIES
from ckprof.instances.runtime.plan import check_operands
from ckprof.ops import InputError, Problem
from ckprof.ops.tensors import has_strides
from ckprof.profiler.api.profiling import File, Several
from ckprof.profiler.api.views import grouped_extra, grouped_views
from ckprof.profiler.core.baseline import vendor_of
from ckprof.profiler.core.row import FORMAT_1_COLUMNS, Result
from ckprof.profiler.results.reading import read_rows, rows_of_table
from ckprof.profiler.store.entry import contest_of
from ckprof.profiler.sweep.values import each

_TORCH_FORMATS = {
    ("NHWGC", 2): "channels_last",
    ("NHWGC", 3): "channels_last_3d",
    **{("NGCHW_GKCYX", rank): "contiguous_format" for rank in (1, 2, 3)},
}


class OtherDeviceWarning(UserWarning):
    """The winner was measured on another model of device, so it may not be the fastest here."""


class VendorFasterWarning(UserWarning):
    """torch's own convolution was faster than the winner."""


@dataclass(frozen=True)
class Winner(Instance):
    """`instance`, split as in the `row` that it won. `prepare` also takes torch's shapes."""

    instance: Instance
    row: Result
    # The model of device that the caller has been warned about, if any.
    warned_of: str = ""

    @property
    def name(self) -> str:
        return self.instance.name

    @property
    def family(self) -> str:
        return self.instance.family

    @property
    def deterministic(self) -> bool:
        return self.instance.deterministic

    def why_not(self, problem: Problem, target: Target) -> str | None:
        return self.instance.why_not(problem, target)

    def workspace_bytes(self, problem: Problem, target: Target) -> int:
        return self.instance.workspace_bytes(problem, target)

    def splitting(self, problem: Problem, target: Target) -> Splitting | None:
        return self.instance.splitting(problem, target)

    def with_split(self, factor: int) -> Instance:
        return replace(self, instance=self.instance.with_split(factor))

    def prepare(
        self,
        problem: Problem,
        x: Tensor,
        w: Tensor,
        y: Tensor,
        *,
        extras: Sequence[Tensor] = (),
        workspace: Tensor | None = None,
    ) -> Launch:
        """Check the tensors, compile, and allocate any workspace. The launch does none of that."""
        x, w, y, *extras = _checked(self.name, problem, x, w, y, extras)
        target = target_of(x.device)
        if reason := self.why_not(problem, target):
            origin = f"; it won on {self.row.device}" * (target.name != self.row.device)
            raise InputError(f"{self.name} cannot run this on {target.name}: {reason}{origin}")
        if target.name not in (self.row.device, self.warned_of):
            _warn_of_device(self.row, target.name)
        if workspace is None:
            size = self.workspace_bytes(problem, target)
            workspace = torch.empty(size, dtype=torch.uint8, device=x.device)
        # Triton loads and launches on the current device, wherever the tensors are.
        index = x.device.index if target.is_gpu else None
        with torch.accelerator.device_index(index):
            enqueue = self.instance.prepare(problem, x, w, y, extras=extras, workspace=workspace)

        def launch() -> None:
            with torch.accelerator.device_index(index):
                enqueue()

        return launch


def best_instance(
    problem: Problem, results: pandas.DataFrame | File, *, plugin: Several[File] = ()
) -> Winner:
    """The fastest passing instance of `problem` in a table, or in a results file.

    Rows of this machine's device come first; with none, there is an OtherDeviceWarning. If
    torch was faster, there is a VendorFasterWarning. A winner of your own must have been
    registered in this process, or be in a `plugin` file.
    """
    if not isinstance(problem, Problem):
        raise InputError(f"best_instance takes one Problem, not {type(problem).__name__}")
    for path in each(plugin):
        plugins.load_plugin(Path(path))
    rows, here = _rows_for(problem, results), _local_models()
    measured = [row.device for row in rows]
    model = next((model for model in here if model in measured), measured[0])
    row = _winning_row([row for row in rows if row.device == model])
    if row.vendor_us and row.time_us and row.vendor_us < row.time_us:
        warnings.warn(
            f"{vendor_of(row)} was faster on {_described(problem)}: it took {row.vendor_us:.1f} µs,"
            f" and the best instance {row.time_us:.1f} µs",
            VendorFasterWarning,
            stacklevel=2,
        )
    if model in here:
        return Winner(_instance_of(row), row)
    _warn_of_device(row, here[0])
    return Winner(_instance_of(row), row, warned_of=here[0])


def _rows_for(problem: Problem, results: pandas.DataFrame | File) -> list[Result]:
    if isinstance(results, str | os.PathLike):
        rows = read_rows(results)
    elif not isinstance(results, pandas.DataFrame):
        raise InputError(f"the results must be a table or a file, not {type(results).__name__}")
    elif missing := [column for column in FORMAT_1_COLUMNS if column not in results]:
        raise InputError(f"the table lacks the columns {', '.join(missing)}")
    else:
        # Checking a row's cells is slow, so leave out first the rows that cannot match.
        sizes = results[["G", "K", "C"]].apply(pandas.to_numeric, errors="coerce")
        near = results[(sizes == [problem.G, problem.K, problem.C]).all(axis="columns")]
        rows = list(rows_of_table(near))
    if own := [row for row in rows if row.problem == problem]:
        return own
    twins = dict.fromkeys(filter(None, (_difference(problem, row.problem) for row in rows)))
    raise InputError(
        f"the results lack {_described(problem)}; profile it first"
        + f". They have it with {'; or '.join(twins)}" * bool(twins)
    )


def _difference(problem: Problem, other: Problem) -> str | None:
    """How `other` differs, if it is the same layer in another batch, type, layout and so on."""
    changes = {
        key: getattr(other, key)
        for key in ("N", "direction", "dtype", "layout", "fused")
        if getattr(other, key) != getattr(problem, key)
    }
    if replace(problem, **changes) != other:
        return None
    return " ".join(f"{key}={value or 'none'}" for key, value in changes.items())


def _described(problem: Problem) -> str:
    return f"{problem.name} {problem.shape_text} ({problem.signature})".lstrip()


def _winning_row(rows: Sequence[Result]) -> Result:
    contest = contest_of(rows)
    if contest.winner:
        return contest.winner
    cause = "nothing was timed" if contest.solved else contest.why_unsolved
    raise InputError(f"{_described(contest.problem)} has no winner in the results: {cause}")


def _instance_of(row: Result) -> Instance:
    instance = plugins.registered_as(row.instance)
    if not instance and row.pool == "plugin" and row.family not in FAMILIES:
        raise InputError(
            f"the winner, {row.instance}, is not registered in this process;"
            " give its file as plugin="
        )
    return (instance or by_name(row.instance)).with_split(row.split_k or 1)


def _local_models() -> list[str]:
    """The current GPU first, and the CPU last."""
    gpus = []
    if torch.cuda.is_available():
        gpus = [torch.cuda.current_device(), *range(torch.cuda.device_count())]
    devices = [*(torch.device("cuda", index) for index in gpus), torch.device("cpu")]
    return [target_of(device).name for device in devices]


def _warn_of_device(row: Result, model: str) -> None:
    warnings.warn(
        f"the results came from another device, {row.device}; profile on {model} to find"
        " what is fastest there",
        OtherDeviceWarning,
        stacklevel=3,
    )


def _checked(
    instance: str, problem: Problem, x: Tensor, w: Tensor, y: Tensor, extras: Sequence[Tensor]
) -> list[Tensor]:
    """The grouped views, if they are what the problem says. A plugin checks nothing by itself."""
    if isinstance(extras, Tensor):
        raise InputError("extras must be a sequence of tensors, such as extras=[bias]")
    views = dict(zip("xwy", grouped_views(problem, x, w, y), strict=True))
    if x.device.type not in ("cuda", "cpu"):
        raise InputError(f"x is on {x.device}, where no instance runs")
    order = _TORCH_FORMATS.get((problem.layout, problem.rank))
    for (name, view), spec in zip(views.items(), problem.tensors, strict=True):
        if order and not has_strides(view, spec):
            raise InputError(
                f"{name} must have the strides of {problem.layout}, {spec.strides}, not"
                f" {view.stride()}; in torch that is .contiguous(memory_format=torch.{order})"
            )
    if problem.fused and len(extras) == len(extents := problem.fused.extras):
        extras = list(map(grouped_extra, extents, extras, problem.extras, extents.values()))
    check_operands(instance, problem, *views.values(), *extras)
    written = problem.signature.by_role("xwy")[2]
    for (first, a), (second, b) in itertools.combinations(views.items(), 2):
        apart = a.data_ptr() + a.nbytes <= b.data_ptr() or b.data_ptr() + b.nbytes <= a.data_ptr()
        if written in (first, second) and not apart:
            raise InputError(f"{first} and {second} share memory, but no instance works in place")
    return [*views.values(), *extras]

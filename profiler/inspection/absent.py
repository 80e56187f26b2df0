"""Inspect for a device that is not here. A child compiles, because a plugin or Triton may abort."""

import importlib.util

from ckprof.instances import Target
from ckprof.instances.core.costs import Kernel
from ckprof.ops import InputError, Problem
from ckprof.profiler.core.offers import Offer
from ckprof.profiler.core.settings import Selection
from ckprof.profiler.inspection.limits import findings_of
from ckprof.profiler.inspection.subject import Inspection, accepting
from ckprof.profiler.measure.outcomes import Failure
from ckprof.profiler.selection.catalogue import Catalogue
from ckprof.profiler.workers.process import Child, Died, connect_to_parent
from ckprof.profiler.workers.reasons import reason_of

_MODULE = "ckprof.profiler.inspection.absent"
_USUAL_LIMIT_S = 600
_NAMED = 5


def inspect_for(
    target: Target, problem: Problem, selection: Selection, listed: bool, limit_s: float | None
) -> Inspection:
    """If `listed`, each kernel has its IR and assembly."""
    limit_s = limit_s or _USUAL_LIMIT_S
    hidden = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "")
    child = Child(_MODULE, {"TRITON_INTERPRET": "0", **hidden})
    try:
        child.send((target, problem, selection, listed))
        answer = child.receive(limit_s)
    except Died as death:
        raise Failure("crashed", f"the process that compiles {death}") from None
    except TimeoutError:
        raise Failure("timeout", f"compiling did not finish in {limit_s:g} s") from None
    finally:
        child.stop()
    if isinstance(answer, Exception):
        raise answer
    offer, kernels = answer
    return Inspection(problem, target, offer, findings_of(kernels, problem, target))


def _compiled(
    target: Target, problem: Problem, selection: Selection, listed: bool
) -> tuple[Offer, list[Kernel]]:
    catalogue = Catalogue(selection, selection.pools)
    catalogue.check_patterns()
    candidates = catalogue.candidates(problem, target)
    offer, *others = offers = accepting(candidates.offers, problem, target)
    if others:
        names = ", ".join(each.key for each in offers[:_NAMED]) + ", ..." * (len(offers) > _NAMED)
        raise InputError(
            f"{len(offers)} instances match, and --target times none; name one: {names}"
        )
    instance = catalogue.instances_of(candidates, target)[offer.key]
    if not importlib.util.find_spec("triton"):
        raise InputError("--target compiles with Triton, which is not installed")

    import torch

    from ckprof.ops.tensors import dtype_on
    from ckprof.profiler.measure.kernels import compiled_kernels

    def launch() -> None:
        """On tensors with no memory, which torch's own operations accept too."""
        x, w, y, *extras = (
            torch.empty_strided(
                s.shape, s.strides, dtype=dtype_on(s.element, target.arch), device="meta"
            )
            for s in (*problem.tensors, *problem.extras)
        )
        workspace = torch.empty(offer.workspace_bytes, dtype=torch.uint8, device="meta")
        instance.prepare(problem, x, w, y, extras=tuple(extras), workspace=workspace)()

    if kernels := compiled_kernels(instance, problem, target, listed, launch, absent=True):
        return offer, kernels
    raise InputError(f"{offer.name} launches no Triton kernel, so only a GPU can show its kernels")


def _serve() -> None:
    connection = connect_to_parent()
    try:
        connection.send(_compiled(*connection.recv()))
    except InputError as error:
        connection.send(error)
    except Exception as error:
        connection.send(Failure("crashed", f"compiling with no device: {reason_of(error)}"))


if __name__ == "__main__":
    _serve()

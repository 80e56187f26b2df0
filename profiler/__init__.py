"""How well it is computed: read shapes, choose instances, compile, verify, time and report.

Each name is imported when it is first used, so that the command starts without torch or pandas.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckprof.profiler.api.accelerating import accelerate
    from ckprof.profiler.api.deciding import decisions
    from ckprof.profiler.api.profiling import profile
    from ckprof.profiler.api.tracing import trace
    from ckprof.profiler.api.views import grouped_views
    from ckprof.profiler.api.winners import best_instance
    from ckprof.profiler.core.row import Result
    from ckprof.profiler.results.reading import read_results
    from ckprof.profiler.shapes.sources import read_shapes

__all__ = [
    "Result",
    "accelerate",
    "best_instance",
    "decisions",
    "grouped_views",
    "profile",
    "read_results",
    "read_shapes",
    "trace",
]

_MODULES = {
    "Result": "core.row",
    "accelerate": "api.accelerating",
    "best_instance": "api.winners",
    "decisions": "api.deciding",
    "grouped_views": "api.views",
    "profile": "api.profiling",
    "read_results": "results.reading",
    "read_shapes": "shapes.sources",
    "trace": "api.tracing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

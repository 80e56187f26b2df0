"""How well it is computed: read shapes, choose instances, compile, verify, time and report."""

from ckprof.profiler.results.reading import read_results
from ckprof.profiler.results.row import Result
from ckprof.profiler.shapes.sources import read_shapes

__all__ = ["Result", "read_results", "read_shapes"]

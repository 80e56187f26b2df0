"""What is computed: problems, types, layouts, the CPU reference, test data and error bounds.

Nothing exported here imports torch, so a bad argument is answered at once.
"""

from ckprof.ops.errors import InputError
from ckprof.ops.fused import Fused
from ckprof.ops.problem import Problem
from ckprof.ops.signature import Signature

__all__ = ["Fused", "InputError", "Problem", "Signature"]

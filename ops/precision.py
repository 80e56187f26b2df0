"""How torch multiplies float32, whatever a plugin or a caller has asked of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_OPERATIONS = ("all", "conv", "matmul")


@contextmanager
def fp32_precision(tf32: bool = False) -> Iterator[None]:
    """Inside, convolutions and matrix products use all of float32, or on a GPU `tf32`.

    torch's older switches, such as `allow_tf32`, write to the `fp32_precision` ones, which are what
    its kernels read. The older ones are left alone: reading one raises if the two kinds disagree.
    """
    wanted = {("generic", "all"): "none"}
    wanted |= {("cuda", operation): "tf32" if tf32 else "ieee" for operation in _OPERATIONS}
    wanted |= {("mkldnn", operation): "ieee" for operation in _OPERATIONS}
    changed = {}
    try:
        # An unset switch reads as its parent. Parents come first, so one that still differs has a
        # value of its own, and putting that back leaves every unset switch unset.
        for switch, value in wanted.items():
            if (before := torch._C._get_fp32_precision_getter(*switch)) != value:
                changed[switch] = before
                torch._C._set_fp32_precision_setter(*switch, value)
        yield
    finally:
        for switch, before in changed.items():
            torch._C._set_fp32_precision_setter(*switch, before)

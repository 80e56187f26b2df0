"""The folder of `--dump`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ckprof.instances.core.costs import Kernel
from ckprof.ops import InputError
from ckprof.ops.errors import file_errors

_LONGEST_NAME = 100


def make_folder(folder: Path) -> None:
    with file_errors("make the folder", folder):
        folder.mkdir(parents=True, exist_ok=True)


def files_of(kernels: Sequence[Kernel]) -> dict[str, bytes]:
    """Named by each kernel's place in the launch, such as `2-gemm_forward.ptx`."""
    stems = (re.sub(r"\W", "_", kernel.name)[:_LONGEST_NAME] for kernel in kernels)
    return {
        f"{number}-{stem}.{kind}": content
        for number, (stem, kernel) in enumerate(zip(stems, kernels, strict=True), 1)
        for kind, content in kernel.listings.items()
    }


def write_files(folder: Path, files: Mapping[str, bytes], overwrite: bool) -> None:
    """Unless `overwrite`, none is written if any exists."""
    if not overwrite and (taken := [name for name in files if (folder / name).exists()]):
        raise InputError(f"{folder / taken[0]} exists; name another folder, or pass --overwrite")
    for name, content in files.items():
        with file_errors("write", folder / name):
            (folder / name).write_bytes(content)

"""benchdnn's batch files: a stream of descriptors, options that apply to later ones, includes."""

import functools
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ckprof.ops import InputError
from ckprof.ops.errors import choose, located
from ckprof.profiler.shapes import descriptors, limits
from ckprof.profiler.shapes.entries import OTHER_OPERATION, UNMATCHED, Entry, Reading, Shape
from ckprof.profiler.shapes.fields import whole_number
from ckprof.profiler.shapes.statements import statements
from ckprof.profiler.shapes.variety import Lack, varied

Names = tuple[str, ...]

_DIRECTIONS = dict.fromkeys(("FWD_B", "FWD_D", "FWD_I"), "fwd") | {"BWD_D": "bwd_data"}
_DIRECTIONS |= dict.fromkeys(("BWD_W", "BWD_WB"), "bwd_weight")
# As src:wei:dst.
_DTYPES = {
    "f32": "fp32",
    "f16": "fp16",
    "bf16": "bf16",
    "s8": "int8",
    "f8_e4m3": "fp8",
    "f8_e5m2:f8_e5m2:f8_e4m3": "bf8",
    "f8_e4m3:f8_e5m2:f8_e4m3": "fp8_bf8",
    "f8_e5m2:f8_e4m3:f8_e4m3": "bf8_fp8",
    "f8_e4m3:f8_e4m3:f32": "fp8_fp32out",
    "bf16:f32:bf16": "bf16_fp32weight",
}
# The older `--cfg` writes the three types with nothing between them, and may add a suffix.
_ELEMENT = re.compile(r"f64|f32|b?f16|s32|[su][48]|f[48]_e\dm\d|e8m0")
_TYPES = re.compile(rf"(?:(?:{_ELEMENT.pattern}):?){{1,3}}(?:_\w+)?")
_MATH_MODES = ("strict", "tf32", "bf16", "f16", "any")
_LAYOUTS = dict.fromkeys(("axb", "acb", "acdb", "acdeb", "nwc", "nhwc", "ndhwc"), "NHWGC")
_LAYOUTS |= dict.fromkeys(("abx", "abc", "abcd", "abcde", "ncw", "nchw", "ncdhw"), "NGCHW_GKCYX")
_OTHER_DRIVERS = re.compile(
    r"--(?:binary|[bgl]norm|brgemm|concat|deconv|eltwise|graph|ip|lrn|matmul|pool|prelu|reduction"
    r"|reorder|resampling|rnn|self|shuffle|softmax|sum|zeropad)"
)
_OPTION = re.compile(r"--[a-z]|-v\d")


def recognises(line: str) -> bool:
    return bool(_OPTION.match(line)) or descriptors.recognises(line)


class Batch:
    """One run of benchdnn. What an included file sets stays set after it, as it does there."""

    def __init__(self, reading: Reading, source: str) -> None:
        self._reading = reading
        self._folders = dict.fromkeys([Path(), Path(source).parent])
        self._open = [os.path.realpath(source)]
        self._is_conv = True
        self._shape = functools.lru_cache(limits.REMEMBERED)(self._varied)
        self._reset()

    def _reset(self) -> None:
        self._directions: Names = ()
        self._dtypes: tuple[str | Lack, ...] = ("fp32",)
        self._modes: Names = ("strict",)
        self._batches = [0]
        self._layouts: dict[str, Names] = {"--stag": ("any",), "--dtag": ("any",)}
        self._match: re.Pattern[str] | None = None

    def entries(self, text: str, source: str, line: int) -> Iterator[Entry]:
        for word in itertools.takewhile(lambda word: word[0] != "#", text.split()):
            option, _, value = word.partition("=")
            if option == "--batch":
                yield from self._included(value.strip("\"'"))
            elif word[0] == "-":
                self._set(option, value.strip("\"'"))
            elif not self._is_conv:
                self._reading.remarks.skipped[OTHER_OPERATION] += 1
            elif self._match and not self._match.search(word):
                self._reading.remarks.skipped[UNMATCHED] += 1
            else:
                yield from (Entry(source, line, shape) for shape in self._shapes(word.strip("'")))

    def _set(self, option: str, value: str) -> None:
        """An option without a value goes back to its default."""
        values = list(dict.fromkeys(filter(None, value.split(","))))
        if option == "--conv" or _OTHER_DRIVERS.fullmatch(option):
            self._is_conv = option == "--conv"
        elif not self._is_conv:
            return
        elif option == "--reset":
            self._reset()
        elif option == "--dir":
            names = (choose(option, name[:40], _DIRECTIONS) for name in values)
            self._directions = tuple(dict.fromkeys(map(_DIRECTIONS.__getitem__, names)))
        elif option in ("--dt", "--cfg"):
            self._dtypes = tuple(map(_dtype, values)) or ("fp32",)
        elif option == "--attr-fpmath":
            # After a colon comes whether the mode applies to integers too.
            modes = (mode.partition(":")[0][:40] or "strict" for mode in value.split(","))
            self._modes = tuple(dict.fromkeys(choose(option, mode, _MATH_MODES) for mode in modes))
        elif option == "--mb":
            self._batches = [whole_number(option, batch) for batch in values] or [0]
        elif option in self._layouts:
            self._layouts[option] = tuple(values) or ("any",)
        elif option == "--match":
            try:
                self._match = re.compile(value) if value else None
            except (re.error, RecursionError, OverflowError) as error:
                raise InputError(f"--match is not a regular expression: {error}") from None
        else:
            self._reading.remarks.ignored[f"benchdnn's {option[:40]}"] = None

    def _shapes(self, descriptor: str) -> Iterator[Shape]:
        options = (self._directions, self._dtypes, self._modes, *self._layouts.values())
        return (self._shape(descriptor, batch, *options) for batch in self._batches)

    def _varied(
        self,
        descriptor: str,
        batch: int,
        directions: Names,
        dtypes: tuple[str | Lack, ...],
        modes: Names,
        *tags: Names,
    ) -> Shape:
        """A `batch` of 0 leaves the descriptor's own."""
        try:
            sizes = descriptors.arguments_of(descriptor)
        except descriptors.Cropped:
            return Shape((), lacking=("a cropped output",))
        if max(len(dtypes), *map(len, tags)) > limits.LISTED:
            raise InputError(f"an option lists more values than the limit of {limits.LISTED}")
        sizes["N"] = batch or sizes["N"]
        computed = itertools.starmap(_computed, itertools.product(dtypes, modes))
        layouts = itertools.starmap(_layout, itertools.product(*tags))
        return varied(sizes, directions, computed, layouts, self._reading.replaced)

    def _included(self, name: str) -> Iterator[Entry]:
        paths = (folder / name for folder in self._folders)
        # Path.is_file raises on a name that is too long.
        if (path := next(filter(os.path.isfile, paths), None)) is None:
            raise InputError(f"--batch: no file {name[:200]!r} here or beside the batch files")
        self._reading.includes += 1
        if os.path.realpath(path) in self._open:
            raise InputError(f"--batch: {name} includes itself")
        if len(self._open) > limits.INCLUDE_DEPTH:
            raise InputError(f"--batch nests deeper than the limit of {limits.INCLUDE_DEPTH}")
        if self._reading.includes > limits.INCLUDES:
            raise InputError(f"--batch includes more files than the limit of {limits.INCLUDES:,}")
        self._folders[path.parent] = None
        self._open.append(os.path.realpath(path))
        source = str(path)
        with self._reading.opened(str(path.absolute()), source) as stream:
            for line, text, _ in statements(self._reading.lines(stream.text, source), source):
                with located(f"{source}:{line}"):
                    yield from self.entries(text, source, line)
        self._open.pop()


def _dtype(text: str) -> str | Lack:
    if not _TYPES.fullmatch(text.lower()):
        raise InputError(f"{text[:40]!r} is not one of benchdnn's types, such as f16 or u8:s8:u8")
    elements = _ELEMENT.findall(text.lower())
    name = elements[0] if len(set(elements)) == 1 else ":".join(elements)
    return _DTYPES.get(name, Lack(name))


def _computed(dtype: str | Lack, mode: str) -> str | Lack:
    """A math mode lets f32 be multiplied in a narrower type."""
    if dtype != "fp32" or mode == "strict":
        return dtype
    return "tf32" if mode == "tf32" else Lack(f"f32 with fpmath {mode}")


def _layout(*tags: str) -> str | Lack:
    """Of the source's and the destination's tags. `any` follows the other one."""
    named = [tag for tag in tags if tag != "any"]
    if unknown := [tag for tag in named if tag not in _LAYOUTS]:
        return Lack(unknown[0])
    layouts = {_LAYOUTS[tag] for tag in named} or {"NHWGC"}
    return layouts.pop() if len(layouts) == 1 else Lack(" to ".join(named))

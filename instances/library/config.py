"""Config files: each line is a family, then `field=value` words, and builds instances.

`direction`, `rank`, `layout`, `dtype` and `fused` take comma lists. `direction` is `fwd` if it is
left out; any of the others then stands for every value that the algorithm can be built for.
`split_k` lists factors at which a gradient is tried, besides the one that it chooses.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckprof.instances.core.algorithm import Algorithm
from ckprof.instances.library.builder import BuiltInstance, build
from ckprof.instances.library.naming import algorithm_from, family_named, texts_of
from ckprof.instances.library.porting.forms import is_ck_string, without_arguments
from ckprof.instances.library.porting.mapping import Port, port
from ckprof.ops import InputError, Signature
from ckprof.ops.dtypes import DTYPES, dtype_named
from ckprof.ops.errors import choose, file_errors, located
from ckprof.ops.fused import kind_named
from ckprof.ops.layouts import LAYOUTS, layout_named
from ckprof.ops.signature import DIRECTIONS, RANKS, direction_named

# Those with no fused operation.
SIGNATURES = tuple(
    Signature(direction, rank, dtype, layout)
    for direction in DIRECTIONS
    for rank in RANKS
    for layout in LAYOUTS
    for dtype in DTYPES
)

_LIMITS = {
    "direction": direction_named,
    "rank": lambda text: int(choose("rank", text, map(str, RANKS))),
    "layout": layout_named,
    "dtype": dtype_named,
    "fused": lambda text: None if text == "none" else kind_named(text),
}


@dataclass(frozen=True)
class ConfigLine:
    algorithm: Algorithm
    limits: Mapping[str, tuple[Any, ...]]
    factors: tuple[int, ...] = ()

    def covers(self, signature: Signature) -> bool:
        return all(getattr(signature, key) in values for key, values in self.limits.items())

    def __str__(self) -> str:
        """As a file has it, without the fields that are at their default."""
        limits = {key: [v or "none" for v in values] for key, values in self.limits.items()}
        words = {key: ",".join(map(str, limits[key])) for key in _LIMITS if key in limits}
        words |= texts_of(self.algorithm)
        words |= {"split_k": ",".join(map(str, self.factors))} if self.factors else {}
        return " ".join([self.algorithm.family, *map("=".join, words.items())])

    def instance_for(self, signature: Signature) -> BuiltInstance | None:
        try:
            return build(signature, self.algorithm) if self.covers(signature) else None
        except InputError:
            return None


@dataclass(frozen=True)
class Statement:
    """One line of a file. A CK string has a `port`, and no `line` if it has no counterpart."""

    place: str
    line: ConfigLine | None
    port: Port | None = None


def read_config(path: Path) -> list[ConfigLine]:
    return load_config(path)[0]


def load_config(path: Path) -> tuple[list[ConfigLine], list[str]]:
    """The file's lines, and the reason for each of its CK strings that builds nothing."""
    statements = _read(path)
    left_out = [
        f"{statement.place}: {reason}"
        for statement in statements
        if statement.port and not statement.line
        for reason in statement.port.remarks.lines()
    ]
    if lines := [statement.line for statement in statements if statement.line]:
        return lines, left_out
    raise InputError(f"{path} builds no instance: {left_out[0]}")


def _read(path: Path) -> list[Statement]:
    try:
        with file_errors("read", path):
            return statements_of(path.read_text(encoding="utf-8-sig"), str(path))
    except UnicodeDecodeError:
        raise InputError(f"cannot read {path}: it is not UTF-8 text") from None


def statements_of(text: str, source: str) -> list[Statement]:
    """A line may also be one of CK's instance strings. CK starts a comment with ; as well."""
    statements = []
    for number, line in enumerate(text.splitlines(), 1):
        # A log's colour codes have a ; of their own.
        code, *comment = re.split("[#;]", re.sub(r"\x1b\[[\d;]*m", "", without_arguments(line)))
        with located(f"{source}:{number}"):
            ported = port(code, Path(source).name) if is_ck_string(code) else None
            words = re.sub(r"\s*([=,])\s*", r"\1", ported.line if ported else code).split()
            parsed = _parse_line(words) if words else None
        if ported and parsed and comment:
            ported.remarks.adapted.append("CK would skip this line, for the # or ; after it")
        if ported or parsed:
            statements.append(Statement(f"{source}:{number}", parsed, ported))
    if not statements:
        raise InputError(f"{source} has no config lines")
    return statements


def _parse_line(words: list[str]) -> ConfigLine:
    kind = family_named(words[0])
    texts: dict[str, str] = {}
    for word in words[1:]:
        key, equals, text = word.lower().partition("=")
        if not equals:
            raise InputError(f"expected field=value, not {word!r}")
        if key in texts:
            raise InputError(f"{key} is given twice")
        texts[key] = text
    texts.setdefault("direction", "fwd")
    limits = {
        key: tuple(map(named, texts.pop(key).split(",")))
        for key, named in _LIMITS.items()
        if key in texts
    }
    factors = _factors(texts.pop("split_k"), limits["direction"]) if "split_k" in texts else ()
    line = ConfigLine(algorithm_from(kind, texts), limits, factors)
    # Each value that the line asks for must build something, or the builder says why not.
    for only in [{key: (value,)} for key in limits for value in limits[key]]:
        if not any(map(line.instance_for, _signatures(limits | only))):
            build(next(_signatures(limits | only)), line.algorithm)
    return line


def _factors(text: str, directions: tuple[object, ...]) -> tuple[int, ...]:
    if directions == ("fwd",):
        raise InputError("split_k is for gradients, and this line's direction is fwd")
    if not re.fullmatch(r"[1-9][0-9]{0,8}(,[1-9][0-9]{0,8})*", text):
        raise InputError(f"split_k must be positive whole numbers joined by commas, not {text!r}")
    return tuple(map(int, text.split(",")))


def _signatures(limits: Mapping[str, tuple[Any, ...]]) -> Iterator[Signature]:
    every = {"direction": DIRECTIONS, "rank": RANKS, "dtype": DTYPES, "layout": LAYOUTS}
    values = (limits.get(key, usual) for key, usual in (every | {"fused": [None]}).items())
    return itertools.starmap(Signature, itertools.product(*values))

"""Instance names, and the text form of an algorithm's fields that names and configs share.

A name is `family-direction-rank-layout-dtype[-fused]`, then a word for each field of the
algorithm that is not at its default: `gemm-fwd-2d-NHWGC-bf16-128x128x64-w8-s3-v8x8`.
"""

import re
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields
from typing import Any

from ckprof.instances.core.algorithm import Algorithm
from ckprof.instances.library.families import FAMILIES
from ckprof.ops import InputError, Signature
from ckprof.ops.errors import choose
from ckprof.ops.fused import KINDS
from ckprof.ops.problem import join_sizes

_NUMBER = r"[0-9]{1,9}"


def name_of(signature: Signature, algorithm: Algorithm) -> str:
    words = [algorithm.family, *str(signature).split()]
    texts = texts_of(algorithm)
    for spec in fields(algorithm):
        if spec.name in texts:
            words.append(spec.metadata["tag"] + ("" if spec.type is bool else texts[spec.name]))
    return "-".join(words)


def parse_name(name: str) -> tuple[Signature, Algorithm]:
    parts = re.fullmatch(r"(\w+)-(\w+)-([0-9])d-(\w+)-(\w+)((?:-\w+)*)", name)
    if not parts:
        raise InputError("a name has the form family-direction-rank-layout-dtype-...")
    family, direction, rank, layout, dtype, rest = parts.groups()
    kind = family_named(family)
    words = rest.split("-")[1:]
    fused = words.pop(0) if words and words[0] in KINDS else None
    texts = dict(_field_of(kind, word) for word in words)
    return Signature(direction, int(rank), dtype, layout, fused), algorithm_from(kind, texts)


def family_named(text: str) -> type[Algorithm]:
    return FAMILIES[choose("family", text, FAMILIES)]


def algorithm_from(kind: type[Algorithm], texts: Mapping[str, str]) -> Algorithm:
    """Build an algorithm from the text of its fields."""
    specs = {spec.name: spec for spec in fields(kind)}
    values = {}
    for key, text in texts.items():
        spec = specs[choose(f"field of {kind.family}", key, specs)]
        values[spec.name] = _value(spec, text)
    for name, spec in specs.items():
        if spec.default is MISSING and name not in values:
            raise InputError(f"{kind.family}: {name} is missing")
    return kind(**values)


def texts_of(algorithm: Algorithm) -> dict[str, str]:
    """The fields that are not at their default, as `algorithm_from` takes them."""
    return {
        spec.name: text_of(value)
        for spec in fields(algorithm)
        if (value := getattr(algorithm, spec.name)) != spec.default
    }


def text_of(value: object) -> str:
    text = join_sizes(value) if isinstance(value, tuple) else str(value)
    return text.lower() if isinstance(value, bool) else text


def _field_of(kind: type[Algorithm], word: str) -> tuple[str, str]:
    for spec in fields(kind):
        tag = spec.metadata["tag"]
        if spec.type is bool and word == tag:
            return spec.name, "true"
        if spec.type is str and word in spec.metadata["choices"]:
            return spec.name, word
        if spec.type not in (bool, str) and re.fullmatch(f"{tag}[0-9][0-9x]*", word):
            return spec.name, word.removeprefix(tag)
    raise InputError(f"{kind.family} has no field written {word!r}")


def _value(spec: Field[Any], text: str) -> Any:
    if spec.type is bool:
        return choose(f"value of {spec.name}", text, ("true", "false")) == "true"
    if spec.type is str:
        return choose(spec.name, text, spec.metadata["choices"])
    if spec.type is int:
        if not re.fullmatch(_NUMBER, text):
            raise InputError(f"{spec.name} must be a whole number, not {text!r}")
        return int(text)
    if not re.fullmatch(f"{_NUMBER}(x{_NUMBER})*", text.lower()):
        raise InputError(f"{spec.name} must be whole numbers joined by x, not {text!r}")
    return tuple(map(int, text.lower().split("x")))

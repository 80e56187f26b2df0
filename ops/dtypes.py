"""Number formats, and the combinations of them that a `--dtype` names."""

from dataclasses import dataclass

from ckprof.ops.errors import choose


@dataclass(frozen=True)
class Element:
    """One number format."""

    name: str
    torch_name: str
    bytes: int
    significand_bits: int

    @property
    def exact_integers(self) -> int:
        """Every integer up to this magnitude is representable."""
        return 2**self.significand_bits - (self.name == "int8")

    @property
    def unit_roundoff(self) -> float:
        """The largest relative error of rounding to nearest. An integer's error is absolute."""
        return 0.0 if self.name == "int8" else 2.0**-self.significand_bits


FP32 = Element("fp32", "float32", 4, 24)
TF32 = Element("tf32", "float32", 4, 11)
FP16 = Element("fp16", "float16", 2, 11)
BF16 = Element("bf16", "bfloat16", 2, 8)
INT8 = Element("int8", "int8", 1, 7)
FP8 = Element("fp8", "float8_e4m3fn", 1, 4)
BF8 = Element("bf8", "float8_e5m2", 1, 3)


@dataclass(frozen=True)
class Types:
    """How the three tensors are stored, and what the operands A and B are multiplied in."""

    x: Element
    w: Element
    y: Element
    compute_a: Element
    compute_b: Element

    @property
    def multiplies_fp8(self) -> bool:
        return self.compute_a in (FP8, BF8)


DTYPES = {
    "fp32": Types(FP32, FP32, FP32, FP32, FP32),
    "tf32": Types(FP32, FP32, FP32, TF32, TF32),
    "fp16": Types(FP16, FP16, FP16, FP16, FP16),
    "bf16": Types(BF16, BF16, BF16, BF16, BF16),
    "int8": Types(INT8, INT8, INT8, INT8, INT8),
    "fp8": Types(FP8, FP8, FP8, FP8, FP8),
    "bf8": Types(BF8, BF8, FP8, BF8, BF8),
    "fp8_bf8": Types(FP8, BF8, FP8, FP8, BF8),
    "bf8_fp8": Types(BF8, FP8, FP8, BF8, FP8),
    "fp8_fp32out": Types(FP8, FP8, FP32, FP8, FP8),
    "bf16_fp32weight": Types(BF16, FP32, BF16, BF16, BF16),
    "fp16_fp8compute": Types(FP16, FP16, FP16, BF8, FP8),
}

_ALIASES = {"float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}


def dtype_named(text: str) -> str:
    return choose("data type", text, DTYPES, _ALIASES)

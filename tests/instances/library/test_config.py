"""Config files, as users write them."""

import pytest

from ckprof.instances import Gemm
from ckprof.instances.library.config import SIGNATURES, read_config
from ckprof.ops import InputError


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "mine.conf"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_config(path)

    return read


def built(line):
    return [i.signature for i in map(line.instance_for, SIGNATURES) if i]


@pytest.mark.parametrize(
    "text",
    [
        "gemm tile=64x32x16 warps=2 flat=true dtype=fp16,bf16",
        "\ufeff# mine\r\n\r\n  GEMM\tTile=64X32X16 WARPS=2 flat=True dtype=BF16,half # a note\r\n",
        "gemm dtype = fp16, bf16  flat = true  warps= 2  tile =64x32x16",
    ],
)
def test_a_line_means_the_same_however_it_is_typed(read, text):
    (line,) = read(text)
    assert line.algorithm == Gemm(tile=(64, 32, 16), warps=2, flat=True)
    assert {signature.dtype for signature in built(line)} == {"fp16", "bf16"}


def test_limits_narrow_a_line_and_one_left_out_stands_for_all_that_builds(read):
    narrow, wide = read(
        "gemm tile=64x64x32 direction=fwd rank=1,3 layout=NCHW dtype=fp32\n"
        "gemm tile=64x64x32 vectors=8x8"
    )
    assert {(s.direction, s.rank, s.layout, s.dtype) for s in built(narrow)} == {
        ("fwd", rank, "NGCHW_GKCYX", "fp32") for rank in (1, 3)
    }
    assert {signature.rank for signature in built(wide)} == {1, 2, 3}
    # Eight values of fp32 are wider than any load.
    assert {s.dtype for s in built(wide)} & {"fp16", "bf16", "fp32"} == {"fp16", "bf16"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("gem tile=64x64x32", "unknown family 'gem'"),
        ("gemm", "tile is missing"),
        ("gemm 64x64x32", "expected field=value, not '64x64x32'"),
        ("gemm tile=64x64x32 wraps=4", "unknown field of gemm 'wraps'"),
        ("gemm tile=64x64x32 warps=4 WARPS=8", "warps is given twice"),
        ("gemm tile=64x64x32 warps=four", "warps must be a whole number"),
        ("gemm tile=64,64,32", "tile must be whole numbers joined by x"),
        ("gemm tile=64x64x30", "tile must be three powers of two"),
        ("gemm tile=64x64x32 flat=maybe", "unknown value of flat 'maybe'"),
        ("gemm tile=64x64x32 split_k=2", "split_k is for gradients"),
        ("gemm tile=64x64x32 direction=bwd_weight split_k=0", "split_k must be positive"),
        ("gemm tile=64x64x32 rank=4", "unknown rank '4'"),
        ("gemm tile=64x64x32 vectors=8x8 dtype=fp16,fp32", "vectors must not pass 16 bytes"),
    ],
)
def test_a_bad_line_is_named_with_its_number_and_cause(read, line, cause):
    with pytest.raises(InputError, match=f"mine.conf:3: .*{cause}"):
        read(f"gemm tile=64x64x32\n\n{line}\n")


@pytest.mark.parametrize(
    ("text", "cause"), [("# nothing\n", "has no config lines"), (b"\xff\xfe\x00", "not UTF-8")]
)
def test_a_file_with_nothing_to_read_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)

"""ckprof's own CSV, as spreadsheets save it and people type it, and results as a source."""

import io
import zipfile

import pytest

from ckprof.ops import InputError, Problem
from ckprof.profiler.core.csvtext import csv_lines
from ckprof.profiler.core.row import COLUMNS, Result
from support import csv_rows

HEADER = "name,N,K,C,filter,input,left_pad"
CLEAN = f"{HEADER}\na,8,16,4,3x3,20x30,1\nb,2,6,4,1,9,0\n"
PROBLEMS = [
    Problem(N=8, K=16, C=4, filter=3, input=(20, 30), left_pad=1),
    Problem(N=2, K=6, C=4, filter=1, input=9),
]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "```csv\n" + CLEAN.replace("16", "1.60E+01") + "```\n",
        "sep=;\n" + CLEAN.replace(",", ";").replace("8;", "8,0;"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(HEADER, "Name,n,k,c,FILTER,Input,Left Pad").replace("x", "X"),
        CLEAN.replace(",", " , ").replace("x", " \N{MULTIPLICATION SIGN} "),
        CLEAN.replace("\n", ",,\n\n,,,,,,\n"),
        "MIOpenDriver conv shapes, N=8 C=4\n\n" + CLEAN + "# the end\n",
        CLEAN.replace("8,", "8.0,").replace("20x30", '"(20, 30)"'),
        'input,note,pad,filter,C,K,N,name\n20x30,,1,3,4,16,8,a\n9,"x\ny",,1,4,6,2,b',
        f"{HEADER}\na,8,16,4,3x3,20x30,1\n\ufeffN,C,K,input,filter,name\n2,4,6,9,1,b\n",
        "|" + CLEAN.replace(",", "|").replace("\n", "|\n|").replace("|a", "|---|:-:|\n|a"),
    ],
)
def test_a_saved_or_typed_file_gives_the_clean_ones_problems(read, text):
    problems = read(text)
    assert (problems, [problem.name for problem in problems]) == (PROBLEMS, ["a", "b"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("16", "1.000"), ":2: K must be a whole number.*without separators"),
        (CLEAN.replace("16", "1,024"), ":2: 8 cells, but the header has 7"),
        (CLEAN.replace("3x3", '"3,3"'), ":2: filter must be whole numbers joined by x"),
        (CLEAN.replace("30,1", '30,"1,0"'), ":2: left_pad must be whole numbers joined by x"),
        (CLEAN.replace("16", "1.02E+03"), ":2: K must be a whole number.*all its digits"),
        ("N,K,C,filter,input\n#DIV/0!,1,1,1,8\n1,1,1,1,8", ":2: N must be a whole number"),
        (CLEAN.replace("2,6", ",6"), ":3: N must be given"),
        (CLEAN.replace("30,1", '30,"1'), ":2: a quote is never closed"),
        (CLEAN.replace("filter", "kernel"), ":1: the header lacks the column filter"),
        (CLEAN.replace("left_pad", "k"), ":1: the column K appears twice"),
        (CLEAN.replace("a,", "é,").encode("cp1252"), ":2: the name .* save it as CSV UTF-8"),
        (CLEAN.encode("utf-16"), " is not UTF-8 text"),
        (HEADER, " has no convolution"),
        ("", " has no convolution"),
    ],
)
def test_a_doubtful_file_gets_a_message_with_the_cause(read, text, cause):
    with pytest.raises(InputError, match=f"list{cause}"):
        read(text)


def test_a_spreadsheets_space_between_thousands_is_read(read):
    assert read(CLEAN.replace("16", "1\xa0024"))[0].K == 1024


def test_a_workbook_is_to_be_saved_as_csv(read):
    book = io.BytesIO()
    with zipfile.ZipFile(book, "w") as archive:
        archive.writestr("xl/workbook.xml", CLEAN)
    with pytest.raises(InputError, match=r"workbook.*save it as CSV"):
        read(book.getvalue())


@pytest.mark.parametrize(
    ("columns", "cells", "signature"),
    [
        ("fuse,type,memory_format", "relu,half,channels_first", "fwd 2d NGCHW_GKCYX fp16 dynamic"),
        ("Precision,Fusion,Dir", "torch.float32,None,wgrad", "bwd_weight 2d NHWGC fp32"),
        ("format,data type", "torch.contiguous_format,f16", "fwd 2d NGCHW_GKCYX fp16"),
        ("type,dtype", "Conv2d,int8", "fwd 2d NHWGC int8"),
    ],
)
def test_obvious_names_of_columns_and_values_are_read(read, columns, cells, signature):
    (problem,) = read(f"N,K,C,filter,input,{columns}\n1,1,1,1,8x8,{cells}\n")
    assert str(problem.signature) == signature


def test_a_column_that_was_taken_for_another_is_named(read):
    with pytest.raises(InputError, match=r"'Conv2d'.*the column type is read as dtype; rename"):
        read("N,K,C,filter,input,type\n1,1,1,1,8,Conv2d\n")


def test_every_unread_column_is_named(shapes):
    text = (
        ",N,K,C,filter,input,stride_h,status,type,dtype\n0,1,1,1,1,8,2,new,conv,fp16\n"
        "N,K,C,filter,input,owner\n1,1,1,1,8,me\n"
    )
    assert shapes("-", stdin=text).stderr.splitlines()[0] == (
        "note: ignored the column stride_h, the column status, the column type, the column owner"
    )
    assert shapes("-", stdin=results()[1]).stderr == ""


@pytest.mark.parametrize("name", ["=1+1", "+a", "-a", "@a", "'=a"])
def test_a_name_stays_text_in_a_spreadsheet_and_comes_back_as_it_was(shapes, read, name):
    written = shapes("--shape", f'name="{name}" N=1 K=1 C=1 filter=1 input=8').stdout
    assert csv_rows(written)[0]["name"] == f"'{name}"
    assert read(written)[0].name == name


def results():
    problem = Problem(N=8, K=16, C=4, filter=3, input=(20, 30), fused="elu:alpha=2", count=5)
    rows = [Result(problem, name, reason='a, "b"\nc', time_us=1.5) for name in ("one", "two")]
    return problem, csv_lines([COLUMNS, *(row.cells() for row in rows)])


def test_results_give_each_problem_once_with_its_count(read):
    problem, text = results()
    assert [(found, found.count) for found in read(text)] == [(problem, 5)]


@pytest.mark.parametrize(("end", "cause"), [(",3\n", "needs a newer ckprof"), ("", "cut short")])
def test_results_of_a_newer_format_or_cut_short_are_refused(read, end, cause):
    with pytest.raises(InputError, match=f"list:4: .*{cause}"):
        read(results()[1].removesuffix(",2\n") + end)

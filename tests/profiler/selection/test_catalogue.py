"""Which instances compete, for a GPU that need not be here."""

import pickle
import sys
from dataclasses import replace

import pytest

from ckprof.instances.library import plugins
from ckprof.instances.library.registry import GPU_POOLS, registered
from ckprof.ops import InputError, Problem
from ckprof.ops.signature import DIRECTIONS
from ckprof.profiler.core.settings import Selection
from ckprof.profiler.selection.catalogue import Catalogue
from support import PLUGINS, run, without
from targets import H100

PROBLEM = Problem(N=2, C=16, K=12, input=(8, 8), filter=3)
PREFIX = "gemm-fwd-2d-NHWGC-bf16-16x16x16"
DECLINES, NARROW, WIDE = f"{PREFIX}-v8x8", f"{PREFIX}-w1", f"{PREFIX}-w1-i64"


@pytest.fixture
def catalogue(tmp_path, monkeypatch):
    """Three config lines and no pool, unless one is named."""
    monkeypatch.setattr(plugins, "_registered", {})
    monkeypatch.setattr(plugins, "_loaded", {})
    config = tmp_path / "mine.conf"
    knobs = ("vectors=8x8", "warps=1", "warps=1 index_bits=64", "warps=1 stages=3")
    config.write_text("".join(f"gemm tile=16x16x16 {line}\n" for line in knobs))

    def catalogue(pools=(), **chosen):
        return Catalogue(Selection(pools, configs=(config,), **chosen), pools)

    return catalogue


def offers(catalogue):
    return catalogue.candidates(PROBLEM, H100).offers


def accepted(catalogue):
    return [offer.name for offer in offers(catalogue) if not offer.why_not]


def test_the_index_counts_only_the_distinct_instances_that_accept(catalogue):
    indices = [(offer.name, offer.index) for offer in offers(catalogue())]
    assert indices == [(DECLINES, None), (NARROW, 0), (WIDE, 1)]


@pytest.mark.parametrize("pools", [("classic",), ("tile",), GPU_POOLS])
def test_config_lines_join_every_pool_and_an_instance_of_both_pools_runs_once(catalogue, pools):
    listed = {i.name for pool in pools for i in registered(pool, PROBLEM.signature)}
    names = [offer.name for offer in offers(catalogue(pools))]
    assert sorted(names) == sorted(listed | {DECLINES, NARROW, WIDE})


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({"instances": ("1",)}, [WIDE]),
        ({"instances": ("2",)}, []),
        ({"instances": ("*-i64",)}, [WIDE]),
        ({"instances": ("1", NARROW)}, [NARROW, WIDE]),
        ({"instances": (f"{NARROW}-s3",)}, [NARROW]),
        ({"instances": (f"{PREFIX}-w2",)}, [f"{PREFIX}-w2"]),
        ({"excludes": ("*-i64",)}, [NARROW]),
        ({"excludes": (NARROW,), "instances": ("0",)}, [WIDE]),
        ({"families": ("GEMM",)}, [NARROW, WIDE]),
        ({"families": ("wavelet",)}, []),
        ({"wide_index": True}, [WIDE]),
    ],
    ids=str,
)
def test_a_selection_leaves_what_it_names(catalogue, chosen, expected):
    assert accepted(catalogue(**chosen)) == expected


def test_a_workspace_limit_is_inclusive(catalogue):
    chosen = {"plugins": (PLUGINS / "paced.py",), "families": ("tidy",)}
    assert accepted(catalogue(max_workspace=1000, **chosen)) == ["slow_to_prepare"]
    (offer,) = offers(catalogue(max_workspace=999, **chosen))
    assert "workspace of 1000 bytes" in offer.why_not


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"instances": ("gem*x7",)}, "matches nothing in the tile pool"),
        ({"instances": (f"{PREFIX}-w3",)}, "warps must be one of"),
        ({"families": ("gem",)}, "unknown family 'gem'; choose from gemm"),
    ],
    ids=str,
)
def test_a_choice_of_nothing_is_refused(catalogue, chosen, message):
    with pytest.raises(InputError, match=message):
        catalogue(("tile",), **chosen).check_patterns()


def test_a_filter_that_cannot_match_gets_a_warning(catalogue):
    chosen = {"excludes": ("gemm", "gemm*"), "families": ("wavelet", "gemm")}
    assert catalogue(("cpu",), **chosen).check_patterns() == [
        "--exclude 'gemm' matches no instance",
        "--family wavelet has no instance in the cpu pool",
    ]


def test_a_plugin_cannot_pass_itself_off_as_a_built_in(catalogue, tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text(f"from ckprof.instances import register\nregister({NARROW!r})(print)")
    with pytest.raises(InputError, match="is a built-in's name"):
        catalogue(plugins=(plugin,))


def test_the_commands_process_receives_candidates_without_torch(catalogue, tmp_path):
    chosen = catalogue(GPU_POOLS, plugins=(PLUGINS / "paced.py",), split_k="all")
    sent = [chosen.candidates(replace(PROBLEM, direction=d), H100) for d in DIRECTIONS]
    for candidates in sent:
        accepting = [offer for offer in candidates.offers if not offer.why_not]
        assert [*candidates.built] == [offer.key for offer in accepting if not offer.plugin] != []
        assert {*chosen.instances_of(candidates, H100)} == {offer.key for offer in accepting}
    (tmp_path / "sent").write_bytes(pickle.dumps(sent))
    script = "import pickle; pickle.load(open('sent', 'rb'))"
    env = without(tmp_path, "torch", "triton")
    assert run(sys.executable, "-c", script, cwd=tmp_path, env=env).stderr == ""


def test_an_instance_named_for_another_type_says_so(catalogue):
    other = replace(PROBLEM, dtype="fp16")
    (offer,) = catalogue(instances=(NARROW,)).candidates(other, H100).offers
    assert "it is built for fwd 2d NHWGC bf16" in offer.why_not

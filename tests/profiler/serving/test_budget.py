"""On a GPU, a winner runs in eager mode only while the host keeps ahead of the device."""

import time
from types import SimpleNamespace

import pytest
import torch
from made_up import problem

from ckprof.profiler.serving import host
from ckprof.profiler.serving.budget import Claim, settle
from ckprof.profiler.serving.calls import Call
from ckprof.profiler.serving.choice import Choice
from ckprof.profiler.serving.kernel import kernel_of
from ckprof.profiler.serving.route import Decision
from stocking import CPU, entry_for

GPU = torch.device("cuda", 0)
time_a_launch_us = host.launch_us.__wrapped__


@pytest.fixture(autouse=True)
def _card(monkeypatch):
    """It moves 1 MB in a microsecond."""
    card = SimpleNamespace(memory_clock_rate=1_000_000, memory_bus_width=4000)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(host, "launch_us", lambda _: 8.0)


def eager(gains_us, moved_bytes):
    """A CPU instance stands in for a kernel. It costs the host 60 µs, and an operation 27."""
    claims = []
    for gain_us in gains_us:
        entry = entry_for(problem(), time_us=1.0, vendor_us=1.0 + gain_us)
        choice = Choice("", entry, kernel_of(entry.problem, entry.instance, None, CPU))
        call = Call(entry.problem, GPU, False, (False, False))
        claims.append(Claim(Decision(call, 1, [choice, None, None]), False, None))
    settle(claims, moved_bytes, GPU)
    return [claim.decision.eager[False] for claim in claims]


def test_where_the_host_is_the_limit_no_winner_adds_to_its_work():
    assert eager([5, 50], [1000] * 10) == [False, False]


def test_where_the_device_is_the_limit_a_small_gain_counts():
    assert eager([5, 50], [100_000_000] * 10) == [True, True]


def test_the_hosts_spare_time_goes_to_the_largest_gain():
    assert eager([5, 50], [33_000_000] * 10) == [False, True]


def test_a_host_that_is_barely_ahead_takes_on_no_small_gain():
    assert eager([5], [28_000_000] * 10) == [False]
    assert eager([100], [28_000_000] * 10) == [True]


def test_a_host_that_is_barely_behind_takes_on_no_large_gain():
    assert eager([500], [16_000_000] * 100) == [False]


@pytest.mark.parametrize(
    ("launch_us", "expected"), [(4, [True, True]), (8, [False, True]), (12, [False, False])]
)
def test_a_faster_host_affords_more(monkeypatch, launch_us, expected):
    monkeypatch.setattr(host, "launch_us", lambda _: launch_us)
    assert eager([5, 50], [33_000_000] * 10) == expected


@pytest.mark.parametrize(("launch_us", "repeatable"), [(7.4, False), (8.7, False), (20, True)])
def test_neither_noise_nor_a_repeatable_run_moves_a_layer(monkeypatch, launch_us, repeatable):
    monkeypatch.setattr(host, "launch_us", lambda _: launch_us)
    with torch.backends.cudnn.flags(deterministic=repeatable):
        assert host.slowness(GPU) == 1


def test_the_host_is_timed_by_its_operations(monkeypatch):
    clock_s = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: sum(clock_s))
    monkeypatch.setattr(torch, "relu", lambda _: clock_s.append(5e-6))
    assert time_a_launch_us(CPU) == pytest.approx(5)

"""The roofline's two ceilings, measured once for each device model and kept on disk."""

import contextlib
import functools
import re
from collections.abc import Callable

import torch

from ckprof.instances import Launch
from ckprof.ops.dtypes import BF8, BF16, DTYPES, FP8, FP32, INT8, TF32, Element
from ckprof.ops.precision import fp32_precision
from ckprof.ops.tensors import narrowed, torch_dtype
from ckprof.profiler.core.settings import cache_folder
from ckprof.profiler.measure.device import Device
from ckprof.profiler.measure.outcomes import BF16_PRODUCTS, Ceilings
from ckprof.profiler.measure.timer import Timer

_SAMPLES = 5


def ceilings_of(device: Device, timer: Timer, dtype: str, fresh: bool = False) -> Ceilings:
    # CPU instances multiply in fp32, whatever the tensors hold.
    compute = DTYPES[dtype].compute_a if device.target.is_gpu else FP32
    # The 8-bit types multiply at one rate, which torch comes closest to in fp8.
    if compute == BF8 or (compute == INT8 and device.target.capability >= 89):
        compute = FP8

    def tflops(element: Element) -> float:
        rate = functools.partial(_matrix_tflops, device, timer, element)
        return _remembered(device, f"{element.name}-tflops", rate, fresh and element == compute)

    # WAVELET's bf16x6 is faster than the scalar units that torch's product uses.
    splits = compute == FP32 and device.target.arch == "sm_90"
    return Ceilings(
        tflops(compute),
        _remembered(device, "copy-gb_s", lambda: _copy_gb_s(device, timer), fresh),
        tflops(BF16) / BF16_PRODUCTS if splits else 0,
    )


def _matrix_tflops(device: Device, timer: Timer, compute: Element) -> float:
    size = 8192 if device.target.is_gpu else 1024
    values = torch.randn(2, size, size, device=device.torch) * (40 if compute == INT8 else 1)
    a, b = narrowed(values, torch_dtype(compute, device.torch))
    one = torch.ones((), device=device.torch)
    products: dict[Element, Launch] = {
        INT8: lambda: torch._int_mm(a, b.T),
        FP8: lambda: torch._scaled_mm(
            a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
        ),
    }
    product = products.get(compute, lambda: torch.mm(a, b.T))
    with fp32_precision(tf32=compute == TF32):
        product()
        times, _ = timer.sample(product, _SAMPLES, cold=False)
    return 2 * size**3 / min(times) / 1e6


def _copy_gb_s(device: Device, timer: Timer) -> float:
    size = 2**29 if device.target.is_gpu else 2**27
    source, target = torch.rand(2, size // 4, device=device.torch)
    times, _ = timer.sample(lambda: target.copy_(source), _SAMPLES, cold=False)
    return 2 * size / min(times) / 1e3


def _remembered(device: Device, what: str, measure: Callable[[], float], fresh: bool) -> float:
    threads = "" if device.target.is_gpu else f" {torch.get_num_threads()} threads"
    model = re.sub(r"\W+", "_", f"{device.target.name}{threads} torch {torch.__version__}")
    path = cache_folder() / model / what
    if not fresh:
        with contextlib.suppress(OSError, ValueError):
            return float(path.read_text())
    value = measure()
    # A read-only home only costs the measurement again next time.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(value))
    return value

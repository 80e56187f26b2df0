"""ckProfiler's output lines, in its form and order, so that log parsers keep working."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import click

from ckprof.ops import Problem
from ckprof.profiler.catalogue import Offer
from ckprof.profiler.operations import Dialect, Operation
from ckprof.profiler.results.row import PASSING, Result
from ckprof.profiler.session import Report

# An instance's name to its x, w, reference and y.
Dump = Callable[[str], list[list[float]]]
_LOG_LABELS = ("input : ", "weight: ", "host_output  : ", "device_output: ")


def descriptor_lines(operation: Operation, problem: Problem) -> Iterator[str]:
    x, w, y = problem.tensors
    values = dict(problem.fused.values) if problem.fused else {}
    per_channel = replace(y, strides=(0, problem.K, 1, *[0] * problem.rank))
    extra = per_channel if values.get("bias") == "channel" else y
    tensors = {"input": x, "weight": w, "output": y, "bias2 (G_K)": per_channel}
    for label in operation.dialect.tensors:
        tensor = tensors.get(label, extra)
        # ckProfiler puts G first in all three.
        order = [0, 1] if label == "weight" else [1, 0]
        lengths, strides = (
            ", ".join(map(str, [*(sizes[axis] for axis in order), *sizes[2:]]))
            for sizes in (tensor.shape, tensor.strides)
        )
        text = f"dim {len(tensor.shape)}, lengths {{{lengths}}}, strides {{{strides}}}"
        yield text if operation.pool == "tile" else f"{label}: {text} "
    if operation.dialect.scales:
        values.setdefault("scale_out", values.get("scale", 1))
        for name in ("scale_in", "scale_wei", "scale_out"):
            yield f"{name}: {values.get(name, 1):g}"


def listing_lines(offers: Sequence[Offer]) -> Iterator[str]:
    yield ""
    yield "Valid instances for this problem:"
    for offer in offers:
        yield _declined(offer) if offer.why_not else f"[{offer.index}] {offer.name}"
    yield ""
    yield f"Total: {sum(not offer.why_not for offer in offers)} valid instances"


def result_lines(
    operation: Operation, report: Report, everyone: Sequence[Offer] | None, dump: Dump | None
) -> Iterator[str]:
    """`everyone` is given when `--instance` chose among them: it is what the index counts in."""
    tile, dialect = operation.pool == "tile", operation.dialect
    rows = {row.instance: row for row in report.rows}
    if not tile:
        yield from _opening(dialect, report, len(everyone or report.offers))
    for number, offer in enumerate([] if dialect.terse and not dump else report.offers):
        row = rows.get(offer.name)
        if dialect.terse:
            yield f"Evaluating [{number}] {offer.name}"
        if offer.why_not and everyone is None:
            yield f"[Not supported] {offer.name}" if tile else _declined(offer)
        elif row and row.status in PASSING:
            yield _perf(row, with_rates=not tile)
        if row and dump and row.status in ("ok", "wrong"):
            for label, values in zip(_LOG_LABELS, dump(offer.name), strict=True):
                yield label + ",".join(f"{value:g}" for value in values)
    yield from _tile_best(report) if tile else _classic_best(dialect, report, everyone)
    yield from _extra_lines(report)


def _opening(dialect: Dialect, report: Report, found: int) -> Iterator[str]:
    for part in dialect.opening:
        if part == "found":
            yield f"{'' if dialect.terse else 'ckProfiler '}found {found} instances"
        elif any(row.status in ("ok", "wrong") for row in report.rows):
            # ckProfiler's next line gives one pair of tolerances, which the verifier does not have.
            yield from ("", "Verifying algorithm against reference convolution...")


def _perf(row: Result, with_rates: bool = True) -> str:
    rates = f" {row.tflops or 0:g} TFlops, {row.gb_s or 0:g} GB/s," if with_rates else ""
    return f"Perf: {_ms(row):10g} ms,{rates} {row.instance}"


def _declined(offer: Offer) -> str:
    return f"{offer.name} does not support this problem"


def _ms(row: Result | None) -> float:
    return (row.time_us or 0) / 1e3 if row else 0


def _classic_best(
    dialect: Dialect, report: Report, everyone: Sequence[Offer] | None
) -> Iterator[str]:
    best = report.best
    indices = {offer.name: offer.index for offer in report.offers if not offer.why_not}
    if dialect.valids:
        yield click.style(f"valids: {len(indices)}", fg="cyan")
    if not dialect.terse:
        index = f" (instance {indices[best.instance]})" if best and dialect.best_index else ""
        yield "Best configuration parameters:"
        yield f"name: {best.instance if best else ''}{index}"
        yield f"avg_time: {_ms(best):g}"
        yield f"tflops: {(best and best.tflops) or 0:g}"
        yield f"GB/s: {(best and best.gb_s) or 0:g}"
    elif best:
        yield f"Best {_perf(best)}"
    if everyone is not None:
        count = sum(not offer.why_not for offer in everyone)
        for row in report.rows:
            if row.instance:
                verdict = "Passed" if row.status in PASSING else "Failed"
                yield f"grouped_conv_fwd_instance ({indices[row.instance]}/{count}): {verdict}"


def _tile_best(report: Report) -> Iterator[str]:
    if best := report.best:
        yield "Best configuration parameters:"
        yield f"name: {best.instance}"
        yield f"avg_time: {_ms(best):g}"


def _extra_lines(report: Report) -> Iterator[str]:
    first = report.rows[0]
    yield f"device: {first.device}"
    if verified := sum(row.status == "ok" for row in report.rows):
        yield f"verified: {verified} of {len(report.rows)} instances"
    if (best := report.best) and best.vendor_us:
        yield f"vendor: {best.vendor_us / 1e3:g} ms, speed-up {best.speedup:.3g}"
    if best and best.floor_us:
        yield f"floor: {best.floor_us / 1e3:g} ms"

"""ckProfiler's output lines, in its form and order, so that log parsers keep working."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import click

from ckprof.ops import Problem
from ckprof.ops.layouts import LAYOUTS
from ckprof.profiler.ckprofiler.operations import Dialect, Operation
from ckprof.profiler.core.baseline import vendor_of
from ckprof.profiler.core.offers import Offer, Report
from ckprof.profiler.core.row import PASSING, Result

# An offer's key to its operands A and B, the reference and its result.
Dump = Callable[[str], list[list[float]]]
_CONV_PARAM = {
    "num_dim_spatial": "rank",
    **{size: size for size in "GNKC"},
    "filter_spatial_lengths": "filter",
    "input_spatial_lengths": "input",
    "conv_filter_strides": "stride",
    "conv_filter_dilations": "dilation",
    "input_left_pads": "left_pad",
    "input_right_pads": "right_pad",
}
_COMPUTED = {"fp16_fp8compute": ", Gemm bf8@fp8", "tf32": ", Compute tf32"}


def _types_text(problem: Problem) -> str:
    x, w, y = (tensor.element.name for tensor in problem.tensors)
    return f"Input {x}, Weight {w}, Output {y}{_COMPUTED.get(problem.dtype, '')}"


def _layout_text(problem: Problem) -> str:
    """It names two spatial axes, whatever the rank."""
    x, w, y = (
        ", ".join(order).replace("S", axes)
        for order, axes in zip(LAYOUTS[problem.layout], ("Hi, Wi", "Y, X", "Ho, Wo"), strict=True)
    )
    return f"Input[{x}], Weight[{w}], Output[{y}]"


def _tile_gradient_opening(problem: Problem, split_k: int | str) -> Iterator[str]:
    of_weights = problem.direction == "bwd_weight"
    if of_weights:
        yield f"Data type: {_types_text(problem)}"
        yield f"Layout: {_layout_text(problem)}"
    yield "ConvParam {"
    for label, name in _CONV_PARAM.items():
        value = getattr(problem, name)
        text = ", ".join(map(str, value)) if isinstance(value, tuple) else value
        yield f"{label}: {text}{'}' * (name == 'right_pad')}"
    if of_weights:
        yield f"Split-K: {-1 if split_k == 'auto' else split_k}"


def descriptor_lines(
    operation: Operation, problem: Problem, split_k: int | str = "auto"
) -> Iterator[str]:
    tile = operation.pool == "tile"
    if tile and operation.split_k:
        yield from _tile_gradient_opening(problem, split_k)
    # With one group, ckProfiler's strides have G outermost.
    outermost = not operation.grouped and problem.layout == "NHWGC"
    x, w, y = (replace(problem, layout="GNHWC") if outermost else problem).tensors
    values = dict(problem.fused.values) if problem.fused else {}
    per_channel = replace(y, strides=(0, problem.K, 1, *[0] * problem.rank))
    extra = per_channel if values.get("bias") == "channel" else y
    tensors = {"input": x, "weight": w, "output": y, "bias2 (G_K)": per_channel}
    tensors |= {"in": x, "wei": w, "out": y, "in_n_c_hi_wi": x, "wei_k_c_y_x": w}
    tensors["bias_k"] = replace(y, shape=(problem.K,), strides=(1,))
    for label in Dialect().tensors if tile else operation.dialect.tensors:
        tensor = tensors.get(label, extra)
        axes = list(range(len(tensor.shape)))
        # ckProfiler puts G first in all three, or has none if it takes none.
        if len(axes) > 1:
            groups = axes.pop(0 if tensor is w else 1)
            axes = [groups, *axes] if "G" in operation.head else axes
        lengths, strides = (
            ", ".join(str(sizes[axis]) for axis in axes) for sizes in (tensor.shape, tensor.strides)
        )
        text = f"dim {len(axes)}, lengths {{{lengths}}}, strides {{{strides}}}"
        yield text if tile else f"{label}: {text} "
    if operation.dialect.scales:
        values.setdefault("scale_out", values.get("scale", 1))
        for name in ("scale_in", "scale_wei", "scale_out"):
            yield f"{name}: {values.get(name, 1):g}"


def found(dialect: Dialect, offers: Sequence[Offer]) -> str:
    return f"{dialect.finder}found {len({offer.name for offer in offers})} instances"


def listed(problem: Problem, offer: Offer) -> str:
    split = "" if problem.direction == "fwd" else f" (SplitK={offer.split_k})"
    return f"[{offer.index}] {offer.name}{split}"


def listing_lines(problem: Problem, offers: Sequence[Offer]) -> Iterator[str]:
    yield ""
    yield "Valid instances for this problem:"
    for offer in offers:
        yield _declined(offer) if offer.why_not else listed(problem, offer)
    yield ""
    yield f"Total: {sum(not offer.why_not for offer in offers)} valid instances"


def result_lines(
    operation: Operation, report: Report, everyone: Sequence[Offer] | None, dump: Dump | None
) -> Iterator[str]:
    """With `--instance`, `everyone` has all the offers, among which the index counts."""
    tile, dialect = operation.pool == "tile", operation.dialect
    rows = {row.key: row for row in report.rows}
    if not tile:
        yield from _opening(dialect, report, everyone or report.offers)
    for number, offer in enumerate([] if dialect.terse and not dump else report.offers):
        row, split = rows.get(offer.key), _split(operation, offer)
        if dialect.terse:
            yield f"Evaluating [{number}] {offer.name}"
        if offer.why_not and everyone is None and dialect.declines:
            yield f"[Not supported] {offer.name}{split}" if tile else _declined(offer)
        elif row:
            yield from _row_lines(operation, offer, row)
        if row and dump and row.status in ("ok", "wrong"):
            tensors = dump(offer.key)
            for label, which in dialect.logs:
                yield label + ",".join(f"{value:g}" for value in tensors[which])
    yield from _tile_best(operation, report) if tile else _classic_best(operation, report, everyone)
    yield from _extra_lines(report)


def _row_lines(operation: Operation, offer: Offer, row: Result) -> Iterator[str]:
    tile, split = operation.pool == "tile", _split(operation, offer)
    if row.status in PASSING and tile and split:
        verdict = "Valid" if row.status == "ok" else "Not Validated"
        yield f"[{verdict}] {_perf(operation, row)}{_tile_index(operation, offer)}{split}"
    elif row.status in PASSING:
        yield _perf(operation, row) + split
    elif tile and split:
        yield f"[Error] {offer.name}{split}"
    elif operation.direction == "bwd_weight":
        yield f"Fail info: splitK: {offer.split_k} {offer.name}"


def _split(operation: Operation, offer: Offer | None) -> str:
    if not operation.split_k:
        return ""
    chosen = offer and offer.auto and operation.name == "grouped_conv_bwd_weight"
    return f", SplitK {offer.split_k if offer else 1}{' (best occupancy)' if chosen else ''}"


def _tile_index(operation: Operation, offer: Offer) -> str:
    return _index(offer) if operation.direction == "bwd_data" else ""


def _index(offer: Offer) -> str:
    """One that a search found has none."""
    return "" if offer.index is None else f" (instance {offer.index})"


def _opening(dialect: Dialect, report: Report, offers: Sequence[Offer]) -> Iterator[str]:
    for part in dialect.opening:
        if part == "found":
            yield found(dialect, offers)
        elif any(row.status in ("ok", "wrong") for row in report.rows):
            # ckProfiler's next line gives one pair of tolerances, which the verifier does not have.
            yield from ("", "Verifying algorithm against reference convolution...")


def _perf(operation: Operation, row: Result) -> str:
    parts = [f"Perf: {_ms(row):{operation.dialect.time_width or ''}g} ms"]
    if operation.pool != "tile":
        parts += [f"{row.tflops or 0:g} TFlops", f"{row.gb_s or 0:g} GB/s"]
    return ", ".join([*parts, row.instance] if operation.dialect.perf_name else parts)


def _declined(offer: Offer) -> str:
    return f"{offer.name} does not support this problem"


def _ms(row: Result | None) -> float:
    return (row.time_us or 0) / 1e3 if row else 0


def _classic_best(
    operation: Operation, report: Report, everyone: Sequence[Offer] | None
) -> Iterator[str]:
    best, dialect = report.best, operation.dialect
    valid = {offer.key: offer for offer in report.offers if not offer.why_not}
    if dialect.valids:
        yield click.style(f"valids: {len(valid)}", fg="cyan")
    if not dialect.best_perf:
        winner = valid[best.key] if best else None
        index = _index(winner) if winner and dialect.best_index else ""
        yield "Best configuration parameters:"
        yield f"name: {best.instance if best else ''}{index}"
        yield f"avg_time: {_ms(best):g}"
        yield f"tflops: {(best and best.tflops) or 0:g}"
        yield f"GB/s: {(best and best.gb_s) or 0:g}{_split(operation, winner)}"
    elif best:
        yield f"Best {_perf(operation, best)}"
    if everyone is not None:
        count = sum(not offer.why_not for offer in everyone)
        for row in report.rows:
            if row.instance and valid[row.key].index is not None:
                verdict = "Passed" if row.status in PASSING else "Failed"
                place = f"{valid[row.key].index}/{count}"
                stem = "grouped_conv" if operation.grouped else "conv"
                yield f"{stem}_{operation.direction}_instance ({place}): {verdict}"


def _tile_best(operation: Operation, report: Report) -> Iterator[str]:
    if best := report.best:
        winner = next(offer for offer in report.offers if offer.key == best.key)
        indent = "\t" if operation.split_k else ""
        yield from [""] if indent else []
        yield "Best configuration parameters:"
        yield f"{indent}name: {best.instance}{_tile_index(operation, winner)}"
        yield f"{indent}avg_time: {_ms(best):g}{_split(operation, winner)}"


def _extra_lines(report: Report) -> Iterator[str]:
    first = report.rows[0]
    yield f"device: {first.device}"
    if verified := sum(row.status == "ok" for row in report.rows):
        yield f"verified: {verified} of {len(report.rows)} instances"
    if (best := report.best) and best.vendor_us:
        yield f"vendor: {best.vendor_us / 1e3:g} ms, speed-up {best.speedup:.3g}"
        yield f"library: {vendor_of(best)}"
    if best and best.floor_us:
        yield f"floor: {best.floor_us / 1e3:g} ms"

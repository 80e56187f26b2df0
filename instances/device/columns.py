"""Between a threads x vector tensor and the tuple of its columns. No value leaves its thread."""

import triton
import triton.language as tl


@triton.jit
def unzip(values: tl.tensor) -> tl.tuple:
    if values.shape[1] == 1:
        return (values.reshape(values.shape[0]),)
    else:
        even, odd = tl.split(values.reshape(values.shape[0], values.shape[1] // 2, 2))
        evens, odds = unzip(even), unzip(odd)
        columns: tl.tuple = ()
        for i in tl.static_range(len(evens)):
            columns = columns + (evens[i], odds[i])
        return columns


@triton.jit
def zip_columns(columns: tl.tuple) -> tl.tensor:
    if len(columns) == 1:
        return columns[0].reshape(columns[0].shape[0], 1)
    else:
        pairs = tl.join(zip_columns(columns[::2]), zip_columns(columns[1::2]))
        return pairs.reshape(pairs.shape[0], len(columns))

"""The types in which cells' values can be delivered, and rounding to the 16-bit ones."""

import numpy as np

from shardify._core.errors import InputError
from shardify._native.kernels import i64, kernel

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
"""NumPy has no bfloat16. An array of this type holds its bits, which the loader gives to torch."""

DTYPES: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
    "float16": np.dtype(np.float16),
    "bfloat16": BFLOAT16,
}

IS_BFLOAT = {"float16": False, "bfloat16": True}
"""For each 16-bit type, the `bfloat` argument of `narrow`."""


def dtype_name(dtype: object) -> str:
    """Return the name of a type that is given as text, or as NumPy's or torch's object."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def overflow_error() -> InputError:
    return InputError(
        "A value in this batch is beyond 65,504, the largest float16. "
        "Use dtype='bfloat16' or 'float32', or log1p=True."
    )


def cast(values: np.ndarray, name: str) -> np.ndarray:
    """Return contiguous float32 values in the type of that name."""
    if name not in IS_BFLOAT:
        return values.astype(name, copy=False)
    halves = np.empty(values.shape, np.uint16)
    if narrow(values.reshape(-1), halves.reshape(-1), IS_BFLOAT[name]):
        raise overflow_error()
    return halves.view(DTYPES[name])


@kernel
def narrow(values: np.ndarray, out: np.ndarray, bfloat: bool) -> bool:
    """Round float32 to the nearest float16, or bfloat16, and write the bits as uint16.

    Return whether a finite value was too large for float16. Ties round to even, as in torch. This
    works on bits because numba has no 16-bit floats.
    """
    words = values.view(np.uint32)
    if bfloat:
        for j in range(len(words)):
            bits = i64(words[j])
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            out[j] = 0x7FC0 if bits & 0x7FFFFFFF > 0x7F800000 else rounded  # NaN stays NaN.
        return False
    overflowed = False
    for j in range(len(words)):
        bits = i64(words[j])
        magnitude = bits & 0x7FFFFFFF
        if magnitude >= 0x477FF000:  # It rounds to above 65,504, or is infinite or NaN.
            overflowed |= magnitude < 0x7F800000
            half = 0x7E00 if magnitude > 0x7F800000 else 0x7C00
        elif magnitude < 0x38800000:  # It is under 2**-14, the smallest normal float16.
            # Adding 0.5 makes the processor round to the spacing of float16's subnormals.
            shifted = np.float32(abs(values[j]) + np.float32(0.5))
            half = i64(shifted.view(np.uint32)) - 0x3F000000
        else:  # Change the exponent's bias from 127 to 15, and round off 13 bits.
            half = (magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13
        out[j] = half | bits >> 16 & 0x8000
    return overflowed

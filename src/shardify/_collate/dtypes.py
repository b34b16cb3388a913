"""The types in which cells' values can be delivered."""

import numpy as np

from shardify._core.errors import InputError
from shardify._native.kernels import i64, kernel

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
"""NumPy has no bfloat16. An array of this type holds its bits, for the loader to hand to torch."""

DTYPES: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
    "float16": np.dtype(np.float16),
    "bfloat16": BFLOAT16,
}

BRAIN = {"float16": False, "bfloat16": True}
"""`narrow`'s last argument, for the types that need it."""


def dtype_name(dtype: object) -> str:
    """The name of a type given as text, or as NumPy's or torch's object."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def overflow() -> InputError:
    return InputError(
        "A value in this batch is beyond 65,504, the largest float16. "
        "Use dtype='bfloat16' or 'float32', or log1p=True."
    )


def cast(values: np.ndarray, name: str) -> np.ndarray:
    """Contiguous float32 values in the named type."""
    if name not in BRAIN:
        return values.astype(name, copy=False)
    halves = np.empty(values.shape, np.uint16)
    if narrow(values.reshape(-1), halves.reshape(-1), BRAIN[name]):
        raise overflow()
    return halves.view(DTYPES[name])


@kernel
def narrow(values: np.ndarray, out: np.ndarray, brain: bool) -> bool:
    """Round float32 to the nearest float16, or bfloat16 if `brain`, as uint16 bits.

    Returns whether a finite value was too large for float16. Numba has no 16-bit floats.
    """
    words = values.view(np.uint32)
    if brain:
        for j in range(len(words)):
            bits = i64(words[j])
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            out[j] = 0x7FC0 if bits & 0x7FFFFFFF > 0x7F800000 else rounded
        return False
    overflowed = False
    for j in range(len(words)):
        bits = i64(words[j])
        size = bits & 0x7FFFFFFF
        if size >= 0x477FF000:
            overflowed |= size < 0x7F800000
            half = 0x7E00 if size > 0x7F800000 else 0x7C00
        elif size < 0x38800000:
            # Adding 0.5 makes the processor round to the spacing of float16's subnormals.
            shifted = np.float32(abs(values[j]) + np.float32(0.5))
            half = i64(shifted.view(np.uint32)) - 0x3F000000
        else:
            half = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13
        out[j] = half | bits >> 16 & 0x8000
    return overflowed

"""Calling a user's transform, with a seeded generator if it asks for one."""

import inspect
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


class Transform:
    """A user's function of one value. If it requires a parameter `rng`, it gets a generator too.

    `name` says which of the loader's transforms it is, so that each draws other numbers.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._stream = function, zlib.crc32(name.encode())
        self._rng_kind = _kind_of_required_rng(function)

    def __call__(self, value: Any, seeds: np.ndarray) -> Any:
        """Transform `value`, which was made from the draws that have these uint64 `seeds`."""
        if self._rng_kind is None:
            return self._function(value)
        entropy = np.ascontiguousarray(seeds, "<u8").reshape(-1).view("<u4")
        rng = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=[self._stream]))
        if self._rng_kind == inspect.Parameter.POSITIONAL_ONLY:
            return self._function(value, rng)
        return self._function(value, rng=rng)


def _kind_of_required_rng(function: Callable[..., Any]) -> int | None:
    """Return how the function takes a parameter `rng` that has no default, or None without one."""
    if isinstance(function, torch.nn.Module):
        function = function.forward
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return None
    # The first parameter takes the value, whatever its name.
    for parameter in parameters[1:]:
        if parameter.name == "rng" and parameter.default is parameter.empty:
            return parameter.kind
    return None

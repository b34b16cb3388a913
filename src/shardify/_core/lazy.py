"""An attribute that is computed on first use."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        """`functools.cached_property` without a lock, as it is from Python 3.12 on.

        Python 3.11 shares one lock between all instances of a class. A worker that is forked
        while another thread holds that lock would wait for it forever.
        """

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute = compute
            self.__doc__ = compute.__doc__

        def __set_name__(self, owner: type, name: str) -> None:
            self._name = name

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            # If two threads compute the value at once, both get the one that was stored first.
            return instance.__dict__.setdefault(self._name, self._compute(instance))


__all__ = ["cached_property"]

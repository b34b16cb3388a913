"""The arguments that decide a plan, checked when they are given. docs/sampling.md has them."""

from dataclasses import dataclass

from shardify._core.errors import InputError, suggest
from shardify._sampling.policies import Ratios, checked_ratios, is_number, is_whole

MAX_WINDOW = 2**27
"""The most samples in a batch or a shuffle buffer."""

_EPOCH_SIZES = ("oversample", "undersample")


@dataclass(frozen=True)
class SamplingOptions:
    batch_size: int = 256
    ratios: Ratios = "natural"
    epoch_size: int | str | None = None
    epoch_fraction: float | None = None
    shuffle: bool = True
    shuffle_buffer: int = 16384
    seed: int = 0
    drop_last: bool = False
    classes_per_batch: int | None = None
    whole_steps: bool = False
    """Not a user's option: round the epoch to a whole number of steps, so that batches are full."""
    fixed_rounding: bool = False
    """Not a user's option: round `MaxRepeats` as it was for states with no "rounding" entry."""
    unit: str = "sample"
    """Not a user's option: what `batch_size` and `epoch_size` count, for messages."""
    block_size: int | None = None

    def __post_init__(self) -> None:
        self._set("ratios", checked_ratios(self.ratios))
        self._check_count("batch_size", MAX_WINDOW)
        self._check_count("shuffle_buffer", MAX_WINDOW)
        if not is_whole(self.seed):
            raise InputError(f"seed must be a whole number, not {self.seed!r}.")
        self._set("seed", int(self.seed))
        for name in ("shuffle", "drop_last"):
            if getattr(self, name) not in (True, False):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}.")
            self._set(name, bool(getattr(self, name)))
        self._check_epoch()
        if self.classes_per_batch is not None:
            self._check_count("classes_per_batch", self.batch_size)
            if self.batch_size % self.classes_per_batch:
                raise InputError(
                    f"batch_size={self.batch_size} must be a multiple of "
                    f"classes_per_batch={self.classes_per_batch}: each class gets an equal part."
                )
        if self.block_size is not None:
            self._check_count("block_size", MAX_WINDOW)
        if not self.shuffle:
            self._check_unshuffled()

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_count(self, name: str, most: int | None = None) -> None:
        value = getattr(self, name)
        if not is_whole(value) or value < 1 or (most and value > most):
            bounds = f"from 1 to {most:,}" if most else "above 0"
            raise InputError(f"{name} must be a whole number {bounds}, not {value!r}.")
        self._set(name, int(value))

    def _check_epoch(self) -> None:
        if isinstance(self.epoch_size, str):
            if self.epoch_size not in _EPOCH_SIZES:
                raise InputError(
                    f"epoch_size={self.epoch_size!r} is neither a number nor a known rule. "
                    + suggest(self.epoch_size, _EPOCH_SIZES)
                )
        elif self.epoch_size is not None:
            self._check_count("epoch_size")
        if self.epoch_fraction is None:
            return
        if self.epoch_size is not None:
            raise InputError("Give epoch_size or epoch_fraction, not both.")
        if not is_number(self.epoch_fraction) or self.epoch_fraction <= 0:
            raise InputError(
                f"epoch_fraction must be a number above 0, not {self.epoch_fraction!r}."
            )
        self._set("epoch_fraction", float(self.epoch_fraction))

    def _check_unshuffled(self) -> None:
        for name in ("ratios", "epoch_size", "epoch_fraction", "classes_per_batch", "block_size"):
            if getattr(self, name) not in (None, "natural"):
                raise InputError(
                    f"shuffle=False gives each sample once, in order, so it takes no {name}. "
                    "Leave one of the two out."
                )

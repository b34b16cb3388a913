"""Loading the state that Lightning drops once `estimated_stepping_batches` has been read.

Reading that property sets up the data before the checkpoint's loops are restored. Lightning then
keeps the loaders' states in its fit loop, and never loads them, so the epoch would start again.
A loader is given no reference to the trainer, but the fit loop calls its `set_epoch` before the
first batch, and so can be found on the call stack.

The loop's attributes are private. If another release of Lightning lacks them, a resumed run gets a
warning. If it calls `set_epoch` from elsewhere, this does nothing. Either change fails
`test_lightning_has_the_private_names_that_a_bare_loader_reads`.
"""

import inspect
from typing import Any

from shardify._core.errors import warn


def load_dropped_state(loader: Any) -> None:
    """If a resuming fit loop is the caller and still holds this loader's state, load it."""
    loop = _calling_fit_loop()
    if not getattr(loop, "restarting", False):
        return
    try:
        states, loaders = loop._combined_loader_states_to_load, loop._combined_loader.flattened
    except AttributeError:
        warn(
            "With this release of Lightning, a loader that goes straight to Trainer.fit may repeat "
            "the resumed epoch if the model reads estimated_stepping_batches. ShardDataModule "
            "resumes in any case."
        )
        return
    stateful = [
        one for one in loaders if hasattr(one, "state_dict") and hasattr(one, "load_state_dict")
    ]
    for candidate, state in zip(stateful, states, strict=False):
        if candidate is loader:
            loader.load_state_dict(state)


def _calling_fit_loop() -> Any:
    frame = inspect.currentframe()
    while frame:
        is_in_fit_loop = frame.f_globals.get("__name__", "").endswith(".loops.fit_loop")
        if is_in_fit_loop and frame.f_code.co_name == "on_advance_start":
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None

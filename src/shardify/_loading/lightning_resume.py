"""Two things that a loader must do for Lightning to resume it exactly.

Lightning reads a loader's length once, but an epoch that was saved before an append is shorter
than the later ones. It also drops the loaders' states once `estimated_stepping_batches` has been
read. That property sets up the data before the checkpoint's loops are restored. Lightning then
keeps the states in its fit loop, and never loads them, so the epoch would start again.

A loader is given no reference to the trainer, but the fit loop calls its `set_epoch` before the
first batch, and so can be found on the call stack.

The loop's attributes are private. If another release of Lightning lacks them, a resumed run gets a
warning. If it calls `set_epoch` from elsewhere, this does nothing. Either change fails
`test_lightning_has_the_private_names_that_a_bare_loader_reads`.
"""

import inspect
from typing import Any

from shardify._core.errors import note, warn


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


def follow_longer_epochs() -> None:
    """If a fit loop is the caller, make it read the loader's length again for every epoch."""
    trainer = getattr(_calling_fit_loop(), "trainer", None)
    if trainer is not None and trainer.reload_dataloaders_every_n_epochs != 1:
        trainer.reload_dataloaders_every_n_epochs = 1
        note(
            "This epoch began before an append, and later ones have more samples. So the trainer "
            "now has reload_dataloaders_every_n_epochs=1."
        )


def _calling_fit_loop() -> Any:
    frame = inspect.currentframe()
    while frame:
        is_in_fit_loop = frame.f_globals.get("__name__", "").endswith(".loops.fit_loop")
        if is_in_fit_loop and frame.f_code.co_name == "on_advance_start":
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None

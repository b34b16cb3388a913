"""The loader, which turns a plan into batches.

`build.py` assembles a `Loader` from the options of `wds_loader`. Each iteration then runs the
three stages of `stages.py`:

1. Plan: `epoch_state.py` decides where the iteration starts, and the plan yields its windows.
2. Read: each window becomes tasks that read its samples (`readers.py`), and tasks that make its
   batches (`batches.py`).
3. Collate: threads run those tasks ahead of the training loop (`prefetch.py`).

With `num_workers=`, the three stages run in other processes (`workers.py`).
"""

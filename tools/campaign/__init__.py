"""The parts of the fault campaign that `faults.py` runs. `docs/reliability.md` describes them.

Each part injects one kind of fault many times. One attempt is a *trial*, and ends in a verdict.
"""

"""The parts of the fault campaign that `faults.py` runs."""

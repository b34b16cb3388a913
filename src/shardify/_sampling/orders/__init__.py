"""The orders, which say which positions make each batch. `base.py` has their interface."""

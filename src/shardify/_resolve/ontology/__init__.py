"""Builds the encoders and hierarchies of obs columns. Start reading at `hierarchies.py`."""

"""The encoders and hierarchies of obs columns."""

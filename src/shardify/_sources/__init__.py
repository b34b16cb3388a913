"""The first stage of a conversion: `discover.py` turns each input into `Source` objects."""

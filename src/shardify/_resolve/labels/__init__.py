"""Which class each sample has."""

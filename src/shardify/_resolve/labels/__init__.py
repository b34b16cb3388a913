"""Decides each sample's class.

`choice` picks the label's columns, and `classes` turns their values into class codes. `tables`
reads `--labels` and `--rename-labels`, and `roll_up` merges classes along a hierarchy.
`stored_classes` gives the samples of a shard set the classes that they had.
"""

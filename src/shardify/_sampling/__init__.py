"""The plan: which samples make which batch. It is arithmetic on counts, with no file and no torch.

A `Population` (the samples, by class) and `SamplingOptions` make a `Plan`. The plan asks an `Order`
which positions make each batch of an epoch, and divides those batches among the ranks. A `Cursor`
tracks the progress through the plan, and saves it. docs/plan.md has a worked example.
"""

"""`Sets`: batches of sets of samples, each from one group, beside matched controls.

`options.py` has the public class. `runs.py` reads obs, and describes the samples as runs that
agree on every column that matters. `groups.py` turns those runs into the population of sets, and
`plan.py` is the plan over it. The order itself is in `_sampling/orders/sets.py`. `batches.py` gives
a collated batch its axis of sets.
"""

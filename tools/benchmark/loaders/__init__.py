"""One module for each loader, imported only in the environment that has it.

`load(store, ...)` gives an iterable of `(x, labels)`, which starts an epoch whenever it is
iterated. `order(store, ...)` gives an obs table, and the rows of it in each batch of one epoch.
`BURST` is the number of batches that the loader reads at a time. Where that varies, it is 1, and
the iterable's `holds_more` tells whether the loader has read more than it has delivered.
"""

BATCH_SIZE = 256
BUFFER = 16_384
TOKENS = 1_000
TARGET_SUM = 10_000

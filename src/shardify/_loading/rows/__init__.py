"""Batches of rows that the user chooses: `ShardSet.take` and `wds_loader(batch_sampler=...)`.

Both borrow the read stage of an unshuffled loader over all splits, whose sample numbers are rows.
They give it windows of their own in place of the plan's.
"""

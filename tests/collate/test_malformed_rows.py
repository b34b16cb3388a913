"""A kernel that decodes rows as it goes must not deliver a malformed one as an empty cell."""

import pytest
from batches import Batch, context_of, random_counts

from shardify import DamageError, Dense, Tokens


class WithBadColumns(Batch):
    """In the field `bad`, the full cell 1 ends with a column beyond the last gene."""

    bad = "x"

    def sparse(self, field):
        rows = super().sparse(field)
        rows.indices[rows.indptr[2] - 1] += field == self.bad
        return rows


@pytest.mark.parametrize("field", ["x", "spliced"])
@pytest.mark.parametrize("collator", [Dense(), Tokens(k=5), Tokens(k=None)])
def test_a_malformed_row_is_an_error_that_names_its_sample(collator, field):
    data = {"x": random_counts(0), "spliced": random_counts(1)}
    samples = WithBadColumns(data)
    samples.bad = field
    with pytest.raises(DamageError, match="sample 1 is"):
        collator.bind(context_of(data)).collate(samples)

"""Encoders and hierarchies of the samples that are kept."""

from collections.abc import Mapping

import pandas as pd

from shardify._resolve.obs import OWN_COLUMNS
from shardify._schema.classes import SPLITS
from shardify._schema.encoders import Encoder, text_of
from shardify._schema.hierarchy import Hierarchy


def trimmed(
    encoders: Mapping[str, Encoder],
    hierarchies: Mapping[str, Hierarchy],
    previous: Mapping[str, Encoder],
    kept: pd.DataFrame | None,
) -> tuple[dict[str, Encoder], dict[str, Hierarchy]]:
    """Forget the new values that only dropped samples had, and add the encoder of `_split`.

    A model sized by an encoder should have no output that nothing trains.

    Args:
        previous: The encoders whose codes must stay.
        kept: The obs of the kept samples, or None if all are.
    """
    encoders = {c: e for c, e in encoders.items() if c == "_source" or c not in OWN_COLUMNS}
    hierarchies = dict(hierarchies)
    for column, encoder in encoders.items():
        if kept is None or column not in kept.columns:
            continue
        fixed, used = len(previous.get(column, ())), set(text_of(kept[column]).categories)
        codes = [code for code, value in enumerate(encoder.values) if code < fixed or value in used]
        if len(codes) < len(encoder):
            values = tuple(encoder.values[code] for code in codes)
            names = tuple(encoder.names[code] for code in codes)
            encoders[column] = Encoder(values, names, tuple(encoder.ids[code] for code in codes))
            if column in hierarchies:
                hierarchies[column] = hierarchies[column].over(values)
    return {**encoders, "_split": Encoder(SPLITS)}, hierarchies

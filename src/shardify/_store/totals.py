"""Detecting cells whose stored total counts are wrong, before a collator uses them.

An earlier release summed a cell's counts over true genes only. For an input without any, such as
antibody counts, that gave totals of zero. Later parts have `WITHOUT_GENES` among their findings.
"""

import numpy as np

from shardify._core.errors import InputError, listing
from shardify._schema.genes import WITHOUT_GENES, true_genes
from shardify._store.catalog import Catalog


def check_totals(catalog: Catalog) -> None:
    """Raise an `InputError` if any input has such totals."""
    manifest = catalog.manifest
    findings = [part.provenance.get("findings", {}) for part in manifest.parts]
    suspect = [bool(item.get("other_features")) and WITHOUT_GENES not in item for item in findings]
    if not any(suspect):
        return
    # This imports pandas, which most loaders start without.
    from shardify._store.tables import read_schema

    var = read_schema(catalog).var
    assert var is not None
    has_genes = (catalog.panels & true_genes(var)).any(axis=1)
    inputs = [
        (source, is_suspect)
        for part, is_suspect in zip(manifest.parts, suspect, strict=True)
        for source in part.sources
        if source.samples
    ]
    sizes = np.array([source.samples for source, _ in inputs])
    panels = catalog.panels_of(sizes.cumsum() - sizes)
    names = [
        source.name
        for (source, is_suspect), panel in zip(inputs, panels, strict=True)
        if is_suspect and not has_genes[panel]
    ]
    if names:
        raise InputError(
            f"{catalog.storage.url()} holds no gene of {listing(names, 3)}, and an earlier release "
            "of shardify totalled these cells over genes only. They cannot be normalised or ranked "
            "by those totals. Convert the inputs again, or give the collator depth=, an obs column "
            "of totals."
        )

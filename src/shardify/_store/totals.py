"""Whether the cells' recorded totals can be used."""

import numpy as np

from shardify._core.errors import InputError, listing
from shardify._schema.genes import WITHOUT_GENES, true_genes
from shardify._store.catalog import Catalog


def check_totals(catalog: Catalog) -> None:
    """Refuse totals from a release that counted only genes, for an input that has no genes."""
    manifest = catalog.manifest
    findings = [part.provenance.get("findings", {}) for part in manifest.parts]
    doubtful = [bool(own.get("other_features")) and WITHOUT_GENES not in own for own in findings]
    if not any(doubtful):
        return
    # This imports pandas, which most loaders start without.
    from shardify._store.tables import read_schema

    var = read_schema(catalog).var
    assert var is not None
    has_genes = (catalog.panels & true_genes(var)).any(axis=1)
    inputs = [
        (source, is_doubtful)
        for part, is_doubtful in zip(manifest.parts, doubtful, strict=True)
        for source in part.sources
        if source.samples
    ]
    sizes = np.array([source.samples for source, _ in inputs])
    panels = catalog.panels_of(sizes.cumsum() - sizes)
    names = [
        source.name
        for (source, is_doubtful), panel in zip(inputs, panels, strict=True)
        if is_doubtful and not has_genes[panel]
    ]
    if names:
        raise InputError(
            f"{catalog.storage.url()} holds no gene of {listing(names, 3)}, and an earlier release "
            "of shardify totalled these cells over genes only. They cannot be normalised or ranked "
            "by those totals. Convert the inputs again, or give the collator depth=, an obs column "
            "of totals."
        )

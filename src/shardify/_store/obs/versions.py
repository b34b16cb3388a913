"""Which obs columns `annotate` has changed, as a part's provenance records it.

A loader's state saves these versions, so that it can name a column that has changed since.
"""

import hashlib

from shardify._store.manifest import Manifest

ANNOTATED = "annotated"
"""The key in a part's provenance. For each column, it holds digests of the part's values: `was`
as they were converted, and `now`."""

REPLACED = "replaced/"
"""How the key begins, among a part's files, of a table that `annotate` has replaced."""


def annotated_columns(manifest: Manifest) -> list[str]:
    names = (name for part in manifest.parts for name in part.provenance.get(ANNOTATED, ()))
    return list(dict.fromkeys(names))


def obs_versions(manifest: Manifest, parts: int) -> dict[str, str]:
    """Return a digest of each column whose values in the first parts are not those converted."""
    changes: dict[str, str] = {}
    for number, part in enumerate(manifest.parts[:parts]):
        for name, digests in part.provenance.get(ANNOTATED, {}).items():
            if digests["now"] != digests["was"]:
                changes[name] = f"{changes.get(name, '')} {number} {digests['now']}"
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in changes.items()}

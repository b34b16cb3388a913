"""The check that a field's members can be told from all others, in every set of a mix."""

from collections.abc import Sequence

from shardify._core.errors import InputError, listing
from shardify._store.catalog import Catalog
from shardify._store.codec.members import own_member, sections_of


def check_member_names(catalogs: Sequence[Catalog], loaded: Sequence[str] | None) -> None:
    """Refuse a `loaded` field that one set stores under a name that another uses differently.

    A mix looks for each of a field's names in every sample, and would find the wrong member.
    """
    everywhere = [field for catalog in catalogs for field in catalog.manifest.fields]
    wanted = [field for field in dict.fromkeys(everywhere) if not loaded or field.name in loaded]
    for catalog in catalogs:
        stored = catalog.manifest.fields
        holds = {member: field.name for field in stored for member in sections_of(field)}
        holds |= {own_member(extension, stored): "" for extension in ("cls", "json")}
        for field in wanted:
            if clashes := [m for m in sections_of(field) if holds.get(m, field.name) != field.name]:
                raise InputError(
                    f"One shard set stores the field {field.name!r} as {listing(clashes)}, which "
                    f"holds something else in {catalog.storage.url()}, so they cannot be mixed. "
                    "Merge them instead: `shardify FIRST SECOND OUT`."
                )

"""`shardify report`: writing one self-contained HTML page that shows a shard set.

The other modules of this package compute the numbers, which go into the page as JSON. The scripts
in `page/` draw them. They put users' text only in text nodes, so no name is parsed as markup.
"""

import base64
import hashlib
import json
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from shardify._core.atomic import whole_file
from shardify._core.errors import InputError
from shardify._review.report import cells, classes, origin
from shardify._store.shard_set import ShardSet, catalog_of
from shardify._write.private_paths import without_folders

_SCRIPTS = ("elements.js", "plots.js", "classes.js", "cells.js", "origin.js", "main.js")


def write_report(shards: ShardSet, path: Path) -> None:
    """Write the page, from the manifest and the tables alone. It appears whole or not at all."""
    page = _page(contents(shards))
    try:
        with whole_file(path) as file:
            file.write(page.encode())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another place.") from error


def contents(shards: ShardSet) -> dict[str, Any]:
    """Return all that the page shows, as JSON data. A section that does not apply is None."""
    catalog, schema = catalog_of(shards), shards.schema
    manifest = without_folders(catalog.manifest)  # Release 0.1 recorded them.
    return {
        "overview": origin.overview(manifest, shards.path),
        "classes": classes.sizes(manifest, schema),
        "hierarchies": classes.hierarchies(manifest, schema),
        "ratios": classes.ratios(catalog),
        "depth": cells.depth(catalog),
        "panels": cells.panels(catalog),
        "genomes": cells.genomes(schema.var),
        "filters": origin.filters(manifest),
        "inputs": origin.inputs(manifest),
        "parts": origin.parts(manifest),
    }


def _page(data: dict[str, Any]) -> str:
    """Return the HTML, with a Content-Security-Policy that allows only its own style and script."""
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    # Only a "<" can end a script element or open a comment in it.
    numbers = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")
    page = Template(_asset("page.html"))
    return page.substitute(policy=policy, style=style, script=script, data=numbers)


def _asset(name: str) -> str:
    return (files("shardify._review.report") / "page" / name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

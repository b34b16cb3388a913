#!/usr/bin/env python
"""What `make shards` runs: convert INPUT into OUT with OPTIONS, unless that is already done.

The three come from the environment, so that no shell reads them. With no INPUT, a small synthetic
atlas is converted and a few balanced batches are shown.
"""

import glob
import hashlib
import json
import os
import shlex
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

from shardify._cli.main import main as shardify

BUILD = Path("build")
DEMO_CELLS = 5_000


def files_behind(word):
    """Those that a word of the command names: itself, its matches, or the lines of an @list."""
    if word.startswith("@") and Path(word[1:]).is_file():
        lines = Path(word[1:]).read_text(errors="replace").split("\n")
        listed = [Path(word[1:]).parent / line.strip() for line in lines if line.strip()]
        return [Path(word[1:]), *(file for path in listed for file in files_behind(str(path)))]
    matches = [word] if os.path.exists(word) else glob.glob(word, recursive=True)  # noqa: PTH110, PTH207
    return sorted(file for match in matches for file in (Path(match), *Path(match).rglob("*")))


def state(words, out):
    paths = [path for word in words for path in files_behind(word)] + [out / "manifest.json"]
    files = [(str(p), p.stat().st_size, p.stat().st_mtime_ns) for p in paths if p.is_file()]
    return json.dumps([words, files])


def show_batches(out):
    from shardify import open_shards, wds_loader

    shards = open_shards(out)
    sizes = sorted(shards.counts().values())
    print(f"\nClasses hold {sizes[0]:,} to {sizes[-1]:,} cells. Their counts in balanced batches:")
    for batch in islice(wds_loader(shards, batch_size=8 * len(sizes), ratios="balanced"), 3):
        counts = Counter(batch["label"].tolist())
        print(f"  x {tuple(batch['x'].shape)}  {[counts[code] for code in range(len(sizes))]}")


def main():
    given, out = os.environ.get("INPUT"), Path(os.environ.get("OUT") or "out")
    source = given or str(BUILD / "atlas.h5ad")
    BUILD.mkdir(exist_ok=True)
    if not given and not Path(source).exists():
        from atlas import write_atlas

        draft = write_atlas(BUILD / "draft.h5ad", DEMO_CELLS, classes=12, genes=2_000, depth=800)
        draft.replace(source)
    words = [source, *shlex.split(os.environ.get("OPTIONS", ""))]
    record = BUILD / f"shards-{hashlib.sha256(bytes(out.resolve())).hexdigest()[:12]}.json"
    if record.exists() and record.read_text() == state(words, out):
        print(f"{out} is up to date.")
        return
    # Only shards that an earlier `make shards` wrote are replaced unasked.
    replace = ["--overwrite"] if record.exists() and "--append" not in words else []
    shardify(["convert", source, str(out), *words[1:], *replace])
    record.write_text(state(words, out))
    if not given:
        show_batches(out)


if __name__ == "__main__":
    sys.exit(main())

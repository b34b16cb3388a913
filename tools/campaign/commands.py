"""The commands that write a shard set, with the files that each starts from and must leave."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from builders import files_of, run_cli, write_adata

import shardify
from campaign.trials import WrongSamples

MANIFEST, WORK = "manifest.json", ".shardify"
PHASES = WORKING, PUBLISHING, TIDYING = "before publishing", "publishing", "tidying"

_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir"}


def watch(act: Callable[[str, tuple[Any, ...]], None]) -> None:
    """From now on, call `act` just before each change that this process makes to a file system."""
    owner = os.getpid()

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in _CHANGES) and os.getpid() == owner:
            act(event, arguments)

    sys.addaudithook(hook)


@dataclass
class Command:
    """A command line, and the contents of its output folder `before` and `after` a clean run."""

    name: str
    words: list[Any]
    out: Path
    before: dict[str, bytes]
    after: dict[str, bytes]

    def reset(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)
        for name, data in self.before.items():
            (self.out / name).parent.mkdir(parents=True, exist_ok=True)
            (self.out / name).write_bytes(data)

    def run(self) -> Any:
        return run_cli(*self.words)

    def phase(self) -> str:
        """Tell from the output folder how far the command has come."""
        path = self.out / MANIFEST
        if path.exists() and path.read_bytes() == self.after[MANIFEST]:
            return TIDYING
        new = self.after.keys() - self.before.keys()
        return PUBLISHING if any((self.out / name).exists() for name in new) else WORKING

    def check_is_whole(self) -> None:
        """Check that the folder holds exactly the old shard set, if any, or the new one."""
        found = files_of(self.out)
        expected = self.after if found.get(MANIFEST) == self.after[MANIFEST] else self.before
        if lost := [n for n in {MANIFEST, *expected} if found.get(n) != expected.get(n)]:
            raise WrongSamples(f"{self.name} lost or changed {lost}")

    def finish(self) -> None:
        """Run the command again, and check that it leaves the right bytes and nothing else."""
        published, ran = self.phase() == TIDYING, self.run()
        # If the first run had already tidied up, this is a second conversion, and is refused.
        assert ran.status == 0 or (published and "already" in ran.err), ran.err
        found = files_of(self.out)
        if lost := [name for name, data in self.after.items() if found.get(name) != data]:
            raise WrongSamples(f"{self.name}, run again, gave other bytes in {lost}")
        assert found.keys() == self.after.keys(), found.keys() - self.after.keys()
        folders = {path for path in self.out.rglob("*") if path.is_dir()}
        assert all(any(folder.iterdir()) for folder in folders), "an empty folder is left"


def commands(folder: Path) -> list[Command]:
    """Return a conversion of two files, and the commands that change its result."""
    paths, out = [folder / f"{name}.h5ad" for name in "abc"], folder / "disk" / "out"
    out.parent.mkdir()
    a, b, c = (
        write_adata(path, (20, 9, 4), seed=seed, prefix=path.stem).X.toarray()
        for seed, path in enumerate(paths)
    )
    options = ["--jobs", 2, "--val", 0.2, "--shard-size", "80KB"]
    relabel = ["--label", "donor_id", "--encoding", "packed"]
    table = folder / "table.csv"
    table.write_text("cell,age,cluster\n" + "".join(f"a{k},{k},c{k % 3}\n" for k in range(33)))
    made: list[Command] = []
    for name, words, matrices in [
        ("conversion", [*paths[:2], out], [a, b]),
        ("append", [paths[2], out, "--append"], [a, b, c]),
        ("overwrite", [*paths[1:], out, "--overwrite", "--encoding", "packed"], [b, c]),
        ("conversion in place", [out, out, "--overwrite", *relabel], [a, b]),
        ("annotate", ["annotate", out, table], [a, b]),
    ]:
        words += [] if name == "annotate" else options
        command = Command(name, words, out, made[0].after if made else {}, {})
        command.reset()
        assert (ran := command.run()).status == 0, ran.err
        command.after = files_of(out)
        rows = shardify.open_shards(out).__getitems__(range(sum(map(len, matrices))))
        np.testing.assert_array_equal([row["x"] for row in rows], np.concatenate(matrices))
        made.append(command)
    return made

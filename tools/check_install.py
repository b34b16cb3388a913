#!/usr/bin/env python
"""Install shardify into empty environments outside the checkout, and run the main job in each.

Every Python gets the oldest dependencies that pyproject.toml declares and the newest that pip
finds, one from a wheel and one from a git URL. Both hold the last commit.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

JOB = """
import importlib.metadata, subprocess, sys
import anndata, numpy as np, webdataset as wds
import shardify

def command(*words):
    done = subprocess.run([sys.prefix + "/bin/shardify", *words], capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done

expected = anndata.read_h5ad("atlas.h5ad").X.toarray()
for encoding in ("plain", "packed"):
    for words in (
        ["atlas.h5ad", encoding, "--encoding", encoding, "--val", "0.2", "--split-by", "donor_id"],
        ["verify", encoding],
        ["export", encoding, encoding + ".h5ad"],
        ["report", encoding, encoding + ".html"],
    ):
        done = command(*words)
        assert not done.returncode, done.stderr
    assert (anndata.read_h5ad(encoding + ".h5ad").X.toarray() == expected).all()
    for collate in ("dense", "sparse"):
        loader = shardify.wds_loader(encoding, ratios="balanced", collate=collate, obs="donor_id")
        batches = list(loader)
        assert len(batches) == len(loader) > 0
        for batch in batches:
            assert (batch["x"].to_dense().numpy() == expected[batch["index"].numpy()]).all()
stock = wds.WebDataset(shardify.open_shards("plain").urls("all"), shardshuffle=False).decode()
assert sum(sample["counts.npy"].sum() for sample in stock) == expected.sum(dtype=np.float64)
assert "shardify[dask]" in command("atlas.h5ad", "x", "--scheduler", "tcp://127.0.0.1:9").stderr
names = "torch numpy numba pandas anndata pyarrow".split()
print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in names))
"""


def run(*words, cwd):
    done = subprocess.run([*map(str, words)], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return done.stdout.strip()


def oldest_versions():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return dict(re.fullmatch(r"([\w-]+)>=([\w.]+)", line).groups() for line in declared)


def check(python, package, oldest, any_torch, folder):
    run(python, "-m", "venv", folder / "env", cwd=folder)
    inside = folder / "env" / "bin" / "python"
    pins = oldest_versions() if oldest else {}
    if not any_torch:
        version = [f"{pins['torch']}.0"] if oldest else []
        run(inside, ROOT / "tools" / "install_torch.py", *version, cwd=folder)
    wanted = [f"{name}=={version}" for name, version in pins.items()]
    run(inside, "-m", "pip", "install", "--no-compile", package, *wanted, cwd=folder)
    shape = ["--classes", 12, "--genes", 500, "--depth", 300]
    run(inside, ROOT / "tools" / "atlas.py", "atlas.h5ad", 1_000, *shape, cwd=folder)
    return run(inside, "-c", JOB, cwd=folder).splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", default=["python3.11", "python3.13"])
    parser.add_argument("--any-torch", action="store_true", help="take pip's build, CUDA or not")
    args = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        url = f"git+{ROOT.as_uri()}"
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", url, cwd=scratch)
        packages = {"wheel": next(Path(scratch).glob("*.whl")), "git URL": url}
        for number, python in enumerate(args.pythons):
            for kind, oldest in zip(packages, (number % 2 == 0, number % 2 == 1), strict=True):
                with tempfile.TemporaryDirectory() as folder:
                    try:
                        result = check(python, packages[kind], oldest, args.any_torch, Path(folder))
                        result = f"ok ({result})"
                    except (OSError, RuntimeError) as error:
                        failed, result = True, f"FAILED\n{error}"
                print(f"{python}, {kind}, {'oldest' if oldest else 'newest'}: {result}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()

"""A virtual environment for each peer, made when it is first needed."""

import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from benchmark.child import RunFailed, check_call

REQUIREMENTS = {
    "annbatch": "annbatch[zarrs]==0.3.1",
    "scdataset": "scDataset==0.3.0",
    "webdataset": "webdataset==1.0.2",
    "h5py": "h5py==3.16.0",
}


def python_of(peer: str, folder: Path) -> Path:
    """The interpreter of the peer's environment under `folder`.

    No torch is ever installed: on Linux that would fetch gigabytes of CUDA. annbatch runs without
    it. The others find torch, NumPy and anndata in this environment, behind their own package.
    """
    home = folder / peer
    python, ready = home / "bin" / "python", home / "installed.txt"
    requirement = REQUIREMENTS[peer]
    if python.exists() and ready.exists() and ready.read_text() == requirement:
        return python

    print(f"Installing {requirement} in {home}", file=sys.stderr)
    alone = peer == "annbatch"
    base = _python_312() if alone else sys.executable
    check_call([base, "-m", "venv", "--clear", home], f"Making {home}")
    options = [] if alone else ["--no-deps"]
    check_call([python, "-m", "pip", "install", *options, requirement], f"Installing {peer}")
    if not alone:
        (site,) = home.glob("lib/python*/site-packages")
        (site / "project.pth").write_text(sysconfig.get_path("purelib") + "\n")
    ready.write_text(requirement)
    return python


def versions(*packages: str) -> str:
    return ", ".join(f"{package} {metadata.version(package)}" for package in packages)


def _python_312() -> str | Path:
    if sys.version_info[:2] >= (3, 12):
        return sys.executable
    candidates = [shutil.which(f"python3.{minor}") for minor in (12, 13, 14)]
    if shutil.which("pyenv"):
        root = subprocess.run(["pyenv", "root"], capture_output=True, text=True).stdout.strip()
        candidates += sorted(Path(root).glob("versions/3.1[2-9].*/bin/python"))
    for candidate in filter(None, candidates):
        # pyenv puts a shim on PATH even for a version that is not selected, and it fails.
        if subprocess.run([candidate, "-V"], capture_output=True).returncode == 0:
            return candidate
    raise RunFailed("annbatch needs Python 3.12. Put python3.12 on PATH, or install it with pyenv.")

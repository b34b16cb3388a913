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
    "annbatch-torch": "annbatch[zarrs]==0.3.1",
    "annbatch-cuda12": "annbatch[zarrs,cupy-cuda12]==0.3.1",
    "annbatch-cuda13": "annbatch[zarrs,cupy-cuda13]==0.3.1",
    "scdataset": "scDataset==0.3.0",
    "webdataset": "webdataset==1.0.2",
    "h5py": "h5py==3.16.0",
    "slaf": "slafdb==0.5.2 pylance==15.0.0 polars==2.2.0 polars-runtime-32==2.2.0 scipy==1.16.3 "
    "lance-namespace==0.13.0 lance-namespace-urllib3-client==0.13.0 loguru smart-open",
    "scdl": "bionemo-scdl==0.1.3",
    "soma_ml": "tiledbsoma-ml==0.1.0",
    "cell-load": "cell-load==0.10.4 toml",
    "scdataloader": "scdataloader==2.1.3",
    "scgpt": "scgpt==0.2.4",
    "litdata": "litdata==0.2.78 obstore==0.12.1 lightning-utilities tifffile",
    "mosaic": "mosaicml-streaming==0.13.0 numpy==2.1.3 Brotli catalogue cramjam python-snappy "
    "xxhash zstd",
}
OFFLINE = {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_OFFLINE": "1"}
"""Some peers bring clients of cloud stores, which have no business with local files."""

_INSTALL_TORCH = Path(__file__).resolve().parents[1] / "install_torch.py"


def python_of(peer: str, folder: Path) -> Path:
    """The interpreter of the peer's environment under `folder`.

    No peer may pull in torch: on Linux that would fetch gigabytes of CUDA. Most find torch, NumPy
    and anndata in this environment, behind their own packages. annbatch needs a newer Python, so
    it stands alone. It runs without torch, or to train with, gets the build that `make` would.
    """
    home = folder / peer
    python, ready = home / "bin" / "python", home / "installed.txt"
    requirement, alone = REQUIREMENTS[peer], peer.startswith("annbatch")
    if not (python.exists() and ready.exists() and ready.read_text() == requirement):
        print(f"Installing {requirement} in {home}", file=sys.stderr)
        base, trains = _python_312() if alone else sys.executable, peer.startswith("annbatch-")
        options = ["--clear"] if trains else ["--clear", "--without-pip"]
        check_call([base, "-m", "venv", *options, home], f"Making {home}")
        if trains:
            check_call([python, _INSTALL_TORCH], "Installing torch")
        install = [sys.executable, "-m", "uv", "pip", "install", "--python", python]
        options = [] if alone else ["--no-deps"]
        check_call([*install, *options, *requirement.split()], f"Installing {peer}")
        ready.write_text(requirement)
    if not alone:
        # Written each time, since another checkout may have made the environment.
        (site,) = home.glob("lib/python*/site-packages")
        (site / "project.pth").write_text(sysconfig.get_path("purelib") + "\n")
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

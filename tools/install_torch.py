#!/usr/bin/env python
"""Install torch into this interpreter's environment: the CPU build, unless there is a GPU.

On Linux, plain `pip install torch` brings several gigabytes of CUDA libraries.
"""

import argparse
import shutil
import subprocess
import sys

TESTED = "2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def has_gpu():
    tool = shutil.which("nvidia-smi")
    return bool(tool) and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", nargs="?", default=TESTED)
    version = parser.parse_args().version
    pip = [sys.executable, "-m", "pip", "install", "-q"]
    if sys.platform != "linux" or has_gpu():
        sys.exit(subprocess.run([*pip, f"torch=={version}"]).returncode)
    # A mirror or a folder of wheels that pip is set up with comes before PyTorch's own index.
    for source in ([], ["--extra-index-url", CPU_INDEX]):
        attempt = subprocess.run([*pip, f"torch=={version}+cpu", *source], capture_output=True)
        if not attempt.returncode:
            return
    sys.exit(
        f"{attempt.stderr.decode()[-1000:]}\nThe CPU build of torch {version} cannot be fetched."
    )


if __name__ == "__main__":
    main()

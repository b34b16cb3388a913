"""Run the seeded fault campaign, and print its table. It needs Linux and the `dev` extra.

    python tools/faults.py [--scale 0.1] [--seed 0] [--only kills damage]

Exits with 1, after listing them, if any trial gave a wrong sample or failed in another way.
"""

import argparse
import logging
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import torch
from tqdm import tqdm

# The campaign shares its builders and its fuzzers with the tests.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from campaign import caching, damage, forgery, formats, fuzz, limits, loading, writing
from campaign.trials import Settings, table

PARTS = {
    "kills": writing.kills,
    "disk": writing.full_disks,
    "flush": writing.flushes,
    "damage": damage.run,
    "forgery": forgery.run,
    "fuzz": fuzz.run,
    "formats": formats.run,
    "loader": loading.run,
    "cache": caching.run,
    "limits": limits.run,
}


def prepare_to_fork() -> None:
    """Start no threads and share no locks, since a forked or killed child could leave one held."""
    torch.set_num_threads(1)
    tqdm.monitor_interval = 0
    tqdm.set_lock(threading.RLock())
    warnings.simplefilter("ignore")
    logging.getLogger("shardify").addHandler(logging.NullHandler())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of trials")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    prepare_to_fork()
    results = []
    for part in arguments.only:
        with tempfile.TemporaryDirectory(prefix="faults-") as folder:
            settings = Settings(Path(folder).resolve(), arguments.seed, arguments.scale)
            for result in PARTS[part](settings):
                print(result.fault, dict(result.verdicts), file=sys.stderr)
                for failure in result.failures:
                    print(f"  {failure}", file=sys.stderr)
                results.append(result)
    print(table(results))
    return int(any(result.failures for result in results))


if __name__ == "__main__":
    sys.exit(main())

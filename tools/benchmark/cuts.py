"""How reads shorten, and the rate falls, as `where` and `balance_by` cut across the classes."""

import statistics
import sys

from benchmark import disk
from benchmark.child import call
from benchmark.table import FORMATS, markdown
from benchmark.workspace import Workspace

HEADER = "selection", "cells a read", "bytes read a cell", "cells a second, warm", "cold"


def _donors(number: int) -> dict:
    return {"where": f"donor_id in {[f'donor {i}' for i in range(number)]}"}


CUTS = {
    "every cell, natural ratios": {},
    "balanced over the stored classes": {"ratios": "balanced"},
    "`where` drops whole classes": {"where": "cell_type not in ['type 0', 'type 1']"},
    "`where` keeps 90% of donors": _donors(90),
    "`where` keeps 50% of donors": _donors(50),
    "`where` keeps 10% of donors": _donors(10),
    "`balance_by` donor": {"ratios": "balanced", "balance_by": "donor_id"},
    "`balance_by` cell type and donor": {
        "ratios": "balanced",
        "balance_by": ["cell_type", "donor_id"],
    },
}


def report(space: Workspace, encoding: str, repeats: int) -> str:
    common = {"loader": "shardify", "store": space.store(encoding), "output": "sparse"}
    runs: dict[tuple[str, bool], list[dict]] = {}
    for round_ in range(repeats):
        for name, options in CUTS.items():
            print(f"Loading: {name}", file=sys.stderr)
            for cold in (False, True) if disk.CAN_EVICT and round_ == 0 else (False,):
                run = call("consumer.rate", cold=cold, **common, **options)
                runs.setdefault((name, cold), []).append(run)

    def rate(name: str, cold: bool) -> str:
        rates = [run["rate"] for run in runs.get((name, cold), [])]
        return FORMATS["rate"](statistics.median(rates)) if rates else ""

    def reads(name: str) -> tuple[str, str]:
        run = runs[name, False][0]
        return f"{run['samples_a_read']:,.1f}", f"{run['bytes_a_sample']:,.0f}"

    rows = [(name, *reads(name), rate(name, False), rate(name, True)) for name in CUTS]
    note = f"Sparse batches from {encoding} shards of {space.describe()}."
    return f"{markdown(HEADER, rows)}\n\n{note}"

"""The figures measured so far, kept in one JSON file that partial runs add to."""

import json
import os
import platform
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from benchmark.child import usable_cores
from benchmark.environments import versions


@dataclass(frozen=True)
class Figure:
    """One quantity over the runs of a trial. `sitting` tells which command measured it."""

    values: tuple[float, ...]
    sitting: float
    whole: bool = True

    @property
    def median(self) -> float:
        return statistics.median(self.values)


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.sitting = time.time()
        saved = json.loads(path.read_text()) if path.exists() else {}
        self.machine: str = saved.get("machine", "")
        self.inputs: dict[str, str] = saved.get("inputs", {})
        self.tuned: dict[str, dict] = saved.get("tuned", {})
        self.trials: dict[str, dict] = saved.get("trials", {})

    def use_input(self, name: str, description: str) -> None:
        """Figures from another input of that name are dropped, so that none is compared across."""
        if self.inputs.get(name) != description:
            self.trials = {k: v for k, v in self.trials.items() if not k.startswith(f"{name} / ")}
        self.inputs[name] = description

    def forget(self, name: str, row: str, who: str) -> None:
        self.trials.pop(f"{name} / {row} / {who}", None)
        self.save()

    def add(self, name: str, row: str, who: str, settings: dict, figures: dict) -> None:
        """Record a run on the input `name`. The runs of earlier sittings are dropped."""
        key = f"{name} / {row} / {who}"
        if self.trials.get(key, {}).get("sitting") != self.sitting:
            self.trials[key] = {"sitting": self.sitting, "settings": settings, "runs": []}
        self.trials[key]["runs"].append(figures)
        self.machine = describe_machine()
        self.save()

    def figure(self, name: str, row: str, who: str, quantity: str) -> Figure | None:
        trial = self.trials.get(f"{name} / {row} / {who}")
        if trial is None or quantity not in trial["runs"][0]:
            return None
        values = tuple(run[quantity] for run in trial["runs"])
        return Figure(
            values, trial["sitting"], all(run.get("whole", True) for run in trial["runs"])
        )

    def rows(self, section: str) -> set[str]:
        """The rows of a section that have figures, on any input."""
        rows = (key.split(" / ")[1] for key in self.trials)
        return {row for row in rows if row.partition(",")[0] == section}

    def settings(self) -> dict[str, list[dict]]:
        """The settings that each contender's figures were taken with."""
        used: dict[str, list[dict]] = {}
        for key, trial in self.trials.items():
            who = key.rpartition(" / ")[2]
            if trial["settings"] and trial["settings"] not in used.get(who, []):
                used.setdefault(who, []).append(trial["settings"])
        return used

    def save(self) -> None:
        names = "machine", "inputs", "tuned", "trials"
        unfinished = self.path.with_suffix(".unfinished")
        unfinished.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_text(json.dumps({name: getattr(self, name) for name in names}, indent=1))
        unfinished.replace(self.path)


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return (
        f"{usable_cores()} cores of {next(models, platform.machine())}, {memory / 2**30:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}, "
        f"{versions('torch', 'numpy', 'numba')}"
    )

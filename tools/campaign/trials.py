"""Trials, run in processes that may crash or hang, and the table of their verdicts."""

import json
import math
import os
import random
import signal
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

RIGHT, REFUSED, WRONG, FAILED = "Right result", "Clear error", "Wrong or lost", "Other failure"

_HANG_SECONDS = 180


class WrongSamples(Exception):
    """A sample was delivered wrong, or was lost."""


@dataclass(frozen=True)
class Settings:
    folder: Path
    seed: int
    scale: float

    def count(self, full: int, least: int = 1) -> int:
        return max(math.ceil(full * self.scale), least)


@dataclass
class Result:
    fault: str
    verdicts: Counter[str] = field(default_factory=Counter)
    remarks: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)

    def add(self, number: int, verdict: str, remark: str) -> None:
        self.verdicts[verdict] += 1
        if verdict in (WRONG, FAILED):
            self.failures.append(f"trial {number}: {remark}")
        elif remark:
            self.remarks[remark] += 1


Trial = Callable[[int, random.Random], tuple[str, str]]
"""From its number and its own generator, to a verdict and a remark for the table."""


def fork(work: Callable[[], object]) -> int:
    """Start a child, which exits with 0 if `work` returns, and never runs its parent's code."""
    if child := os.fork():
        return child
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def wait(child: int) -> int:
    """Its exit status, or minus the signal that ended it."""
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def run_trials(
    settings: Settings, fault: str, count: int, trial: Trial, setup: Callable[[], object] = tuple
) -> Result:
    """Run them in a child. If one ends it, another runs `setup` again and takes the rest."""
    result, done = Result(fault), 0

    def work() -> None:
        setup()
        with os.fdopen(writer, "w", buffering=1) as stream:
            for number in range(done, count):
                signal.alarm(_HANG_SECONDS)
                rng = random.Random(f"{settings.seed} {fault} {number}")
                print(json.dumps(_judge(trial, number, rng)), file=stream)

    while done < count:
        reader, writer = os.pipe()
        child = fork(work)
        os.close(writer)
        with os.fdopen(reader) as stream:
            for line in stream:
                result.add(done, *json.loads(line))
                done += 1
        ending = wait(child)
        if done < count:
            cause = "hung" if ending == -signal.SIGALRM else f"ended its process with {ending}"
            result.add(done, FAILED, cause)
            done += 1
    return result


def _judge(trial: Trial, number: int, rng: random.Random) -> tuple[str, str]:
    try:
        return trial(number, rng)
    except WrongSamples as error:
        return WRONG, str(error)
    except Exception:
        return FAILED, traceback.format_exc(-3)


def table(results: Iterable[Result]) -> str:
    verdicts = RIGHT, REFUSED, WRONG, FAILED
    lines = [["Fault", "Trials", *verdicts, "Notes"], ["---", *["---:"] * 5, "---"]]
    for result in results:
        counts = [result.verdicts.total(), *(result.verdicts[verdict] for verdict in verdicts)]
        several = counts[0] > 1
        remarks = [f"{n:,} {text}" if several else text for text, n in result.remarks.most_common()]
        lines.append([result.fault, *(f"{count:,}" for count in counts), ", ".join(remarks)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)

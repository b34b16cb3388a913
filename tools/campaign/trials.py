"""Running trials in child processes, which may crash or hang, and tabulating their verdicts."""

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
        """Return the number of trials to run, given the number at full scale."""
        return max(math.ceil(full * self.scale), least)


@dataclass
class Result:
    fault: str
    verdicts: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)

    def add(self, number: int, verdict: str, note: str) -> None:
        self.verdicts[verdict] += 1
        if verdict in (WRONG, FAILED):
            self.failures.append(f"trial {number}: {note}")
        elif note:
            self.notes[note] += 1


Trial = Callable[[int, random.Random], tuple[str, str]]
"""Takes the trial's number and a seeded generator. Returns a verdict, and a note for the table."""


def fork(work: Callable[[], object]) -> int:
    """Run `work` in a child, and return its id. The child exits with 0 if `work` returns."""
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
    """Return the child's exit status, or minus the signal that ended it."""
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def run_trials(
    settings: Settings, fault: str, count: int, trial: Trial, setup: Callable[[], object] = tuple
) -> Result:
    """Run the trials in a child. If one kills it, a new child runs `setup` and the rest."""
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
        status = wait(child)
        if done < count:
            cause = "hung" if status == -signal.SIGALRM else f"ended its process with {status}"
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
        notes = [f"{n:,} {text}" if several else text for text, n in result.notes.most_common()]
        lines.append([result.fault, *(f"{count:,}" for count in counts), ", ".join(notes)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)

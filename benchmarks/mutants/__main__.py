"""`python -m benchmarks.mutants` prints the score. Its exit status is 1 if a target is missed."""

import argparse
import multiprocessing
import os
import random
import sys
import tomllib
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.mutants import planted, projects, sources
from benchmarks.tables import markdown

Verdicts = dict[str, str | None]
TARGET = 0.95


def _log(case: object, verdicts: Verdicts) -> None:
    said = [f"{judge}: {text or 'ok'}" for judge, text in verdicts.items() if text is not None]
    print(case, *said, sep="  |  ", file=sys.stderr, flush=True)


def _row(name: str, verdicts: list[Verdicts]) -> list[str]:
    tried = [each["opcheck"] for each in verdicts if each["opcheck"] is not None]
    opcheck = f"{sum(map(bool, tried))} of {len(tried)}" if tried else "cannot run"
    return [name, f"{sum(bool(each['audit']) for each in verdicts)} of {len(verdicts)}", opcheck]


def score_planted(only: str) -> bool:
    cases = [case for case in planted.everything() if only in str(case)]
    groups: dict[str, list[Verdicts]] = defaultdict(list)
    wrong, spawn = 0, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(None, spawn, torch.set_num_threads, (1,)) as pool:
        for case, verdicts in zip(cases, pool.map(planted.judge, cases), strict=True):
            _log(case, verdicts)
            groups[f"Planted in {case.form}s" if case.fault else "Originals"].append(verdicts)
            wrong += bool(verdicts["audit"]) != bool(case.fault)
    print(markdown(["Failed", "Audit", "opcheck"], [_row(*group) for group in groups.items()]))
    return not wrong


def choose(most: int, seed: int) -> list[sources.Mutant]:
    """Return the originals, and up to `most` mutants for each language and rule."""
    groups: dict[tuple[str, str], list[sources.Mutant]] = defaultdict(list)
    for mutant in sources.everything():
        groups[mutant.language, mutant.rule].append(mutant)
    rng = random.Random(seed)
    chosen = [m for group in groups.values() for m in rng.sample(group, len(group))[:most]]
    return [*dict.fromkeys(sources.Mutant(*mutant[:3]) for mutant in chosen), *chosen]


def score_sources(mutants: list[sources.Mutant]) -> bool:
    harmless = tomllib.loads(Path(__file__).with_name("harmless.toml").read_text())
    groups: dict[str, list[Verdicts]] = defaultdict(list)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for mutant, verdicts in zip(mutants, pool.map(projects.judge, mutants), strict=True):
            _log(mutant, verdicts)
            if not mutant.file:
                groups["Originals"].append(verdicts)
            elif verdicts["audit"] == projects.DOES_NOT_BUILD:
                continue
            elif not verdicts["audit"] and mutant.new in harmless.get(mutant.file, {}):
                groups["Harmless edits"].append(verdicts)
            else:
                groups[mutant.language].append(verdicts)
    apart = ("Originals", "Harmless edits")
    counted = [each for name, group in groups.items() if name not in apart for each in group]
    rows = [_row(*group) for group in (*groups.items(), ("All that change behaviour", counted))]
    print(markdown(["Failed", "Audit", "opcheck"], rows))
    alarms = any(each["audit"] for each in groups["Originals"])
    return not alarms and sum(bool(each["audit"]) for each in counted) >= TARGET * len(counted)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mutants", description=__doc__)
    parser.add_argument("--part", choices=("planted", "sources"), help="run just this part")
    parser.add_argument("--only", default="", metavar="TEXT", help="run those whose name has TEXT")
    parser.add_argument("--most", type=int, default=6, help="edits for each language and rule")
    parser.add_argument("--seed", type=int, default=0, help="chooses those edits")
    arguments = parser.parse_args()
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # or idle threads spin on another process's core
    met = arguments.part == "sources" or score_planted(arguments.only)
    if arguments.part != "planted":
        mutants = choose(arguments.most, arguments.seed)
        met &= score_sources([mutant for mutant in mutants if arguments.only in str(mutant)])
    sys.exit(not met)


if __name__ == "__main__":
    main()

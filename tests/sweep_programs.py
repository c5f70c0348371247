"""Compare generated linalg programs with the interpreter.

    python tests/sweep_programs.py 0 1000 --on cpu emulator:gfx942 emulator:gfx942/iree --log sweep.jsonl

Seeds take the devices in turn; `/iree` or `/tiled` asks for that pipeline, the latter with programs in its
families' forms and with drawn schedules. With `--log` it resumes, runs the faults again, and sums up the whole log.
`--show` prints the programs instead. It exits with 1 if any is at fault.
"""

import argparse
import collections
import dataclasses
import json
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from programs import Verdict, generate, judge_seeds


def verdicts(cases, together):
    """They run in a child, so that a crash is one more verdict."""
    waiting = collections.defaultdict(list)
    for seed, place in cases:
        waiting[place].append(seed)
    batches = collections.deque(
        sorted(
            (seeds[i : i + together], place) for place, seeds in waiting.items() for i in range(0, len(seeds), together)
        )
    )
    pool = None
    while batches:
        seeds, place = batches.popleft()
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=30)
        try:
            found = pool.submit(judge_seeds, seeds, *place.split("/")).result()
        except BrokenProcessPool:
            pool, found = None, {seeds[0]: Verdict("failed", "the process died")} if len(seeds) == 1 else {}
            batches.extendleft(([seed], place) for seed in seeds if seed not in found)
        yield from (((seed, place), verdict) for seed, verdict in found.items())


def summarize(known):
    counts = collections.Counter(
        (place, x.outcome, "" if x.is_fault else re.sub(r"\b\d+\b", "N", x.detail)[:100])
        for (_, place), x in known.items()
    )
    for (place, outcome, detail), count in sorted(counts.items()):
        print(f"{count:6} {outcome:8} {place:24} {detail}")
    sharp, elements = (sum(getattr(x, name) for x in known.values()) for name in ("sharp", "elements"))
    print(f"{len(known)} programs; {sharp} of their {elements} elements were held to 1 percent or better")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--on", nargs="+", default=["cpu", "emulator:gfx942"], metavar="DEVICE")
    parser.add_argument("--together", type=int, default=10, help="programs in each run of the compiler")
    parser.add_argument("--log", type=Path)
    parser.add_argument("--show", action="store_true")
    options = parser.parse_args()
    cases = [(seed, options.on[seed % len(options.on)]) for seed in range(options.start, options.stop)]
    if options.show:
        print(*(generate(seed, place.endswith("/tiled")).text for seed, place in cases), sep="\n")
        return 0
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    known = {(seed, place): Verdict(*fields) for seed, place, *fields in map(json.loads, lines)}
    for case, verdict in verdicts([x for x in cases if x not in known or known[x].is_fault], options.together):
        known[case] = verdict
        if verdict.is_fault:
            print(*case, verdict.outcome, verdict.detail.splitlines()[0], flush=True)
        if options.log:
            with options.log.open("a") as log:
                print(json.dumps([*case, *dataclasses.astuple(verdict)]), file=log)
    summarize(known)
    return int(any(x.is_fault for x in known.values()))


if __name__ == "__main__":
    sys.exit(main())

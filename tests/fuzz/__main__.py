"""Feeds convflow mutated models and random graphs. Any signal, hang, wrong answer or foreign exception is a fault."""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from fuzz import children, corpus, targets


def arguments():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--cases", type=int, default=sys.maxsize, help="stop after this many")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6) * 10**6, help="that of the first case")
    parser.add_argument("--replay", type=int, nargs="+", metavar="SEED", help="run these cases, and print all of each")
    parser.add_argument("--only", default="", help="skip the targets whose names do not contain this")
    parser.add_argument("--small", action="store_true", help="start only from built models, which load quickly")
    return parser.parse_args()


def fuzz(options, folder):
    models = corpus.gather(options.small)
    targets.warm_up()
    started = time.monotonic()
    seeds = options.replay or range(options.seed, min(options.seed + options.cases, sys.maxsize))
    counts, faults = defaultdict(Counter), defaultdict(list)
    print(f"starting at seed {seeds[0]}", flush=True)
    for seed, outcome in children.outcomes(
        lambda seed: targets.attempt(seed, models, folder, options.only), seeds, started + 60 * options.minutes
    ):
        target = targets.target_of(seed).__name__
        counts[target]["faults" if outcome.details else outcome.kind] += 1
        if outcome.details:
            faults[outcome.kind].append(seed)
        if options.replay or faults.get(outcome.kind) == [seed]:
            print(f"\n== seed {seed}, {target}: {outcome.kind}\n{outcome.details}", flush=True)
    times, total = os.times(), sum(count.total() for count in counts.values())
    print(f"\n{total} cases in {(time.monotonic() - started) / 60:.2f} minutes", end=", ")
    print(f"with {times.children_user + times.children_system:.0f} s of CPU")
    for target, count in sorted(counts.items()):
        print(f"  {target}: {', '.join(f'{number} {kind}' for kind, number in sorted(count.items()))}")
    for kind, found in sorted(faults.items()):
        print(f"{len(found)} times {kind}; --replay {found[0]}{' --small' * options.small}")
    return bool(faults)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CONVFLOW_CACHE_DIR"] = f"{scratch}/cache"
        sys.exit(fuzz(arguments(), Path(scratch, "case")))

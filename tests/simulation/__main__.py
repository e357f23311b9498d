"""Run many seeds on all cores, or replay one and print all that happens in it."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor

from .run import describe_failure, simulate, summarize


def main():
    parser = argparse.ArgumentParser(prog="simulation", description=__doc__)
    parser.add_argument("--seed", type=int, help="replay this seed")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=3000, help="how many seeds to run")
    parser.add_argument("--workers", type=int, help="how many processes to use")
    args = parser.parse_args()
    if args.seed is not None:
        world = simulate(args.seed)
        print(*world.trace, sep="\n")
        return describe_failure(args.seed, world) if world.violations else 0
    seconds = failures = 0
    with ProcessPoolExecutor(args.workers) as pool:
        for simulated, failure in pool.map(summarize, range(args.first, args.first + args.count)):
            seconds += simulated
            if failure:
                failures += 1
                print(failure, flush=True)
    print(f"{args.count} seeds, {seconds / 3600:.1f} simulated hours, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Replay the 504 incident in three set-ups.

It exits with 1 if set-up c misses a target, and with 2 if the machine could not keep up.
"""

import argparse
import sys
from dataclasses import fields

from tests.benchmarks.incident import report
from tests.benchmarks.incident.replay import replay
from tests.benchmarks.incident.scenario import Scenario

# In the incident's seconds: a twentieth of a typical model call.
MOST_LAG = 0.1


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--loads", type=float, nargs="+", default=[1, 1.5, 2], help="x normal")
    parser.add_argument("--setups", choices=["abc", "bc"], default="abc", help="which to run")
    for field in fields(Scenario):
        if field.name != "load":
            flag = "--" + field.name.replace("_", "-")
            parser.add_argument(flag, type=field.type, default=field.default, help=" ")
    options = vars(parser.parse_args())
    loads, setups = options.pop("loads"), options.pop("setups")
    results = {}
    for load in loads:
        print(f"Running load {load:g}", file=sys.stderr)
        results[load] = replay(Scenario(load=load, **options), setups)
    print(report.everything(results))
    if any(
        cell.lag > MOST_LAG * options["scale"]
        for cells in results.values()
        for cell in cells.values()
    ):
        print(
            "The machine was too busy for these figures to count. Raise --scale.", file=sys.stderr
        )
        return 2
    checks = [report.targets(cells["b"], cells["c"]) for cells in results.values()]
    return 0 if all(met for check in checks for met, _ in check.values()) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Measure the CPU time that llmtrace and its peers add to a call.

Each contender has its own process, and takes turns with a bare one. All send spans through a batch
processor to an exporter that counts them, with metrics on and content capture off. For LangChain a
peer is its LangChain instrumentation alone; for a call that is not to a model, OpenTelemetry's
httpx instrumentation. The peers are listed in tests/benchmarks/peers.txt.
"""

import argparse
import sys

from tests.benchmarks.harness import positive, provider_process
from tests.benchmarks.overhead.contenders import TITLES, applies
from tests.benchmarks.overhead.measure import measure_set
from tests.benchmarks.overhead.profiling import profile
from tests.benchmarks.overhead.replies import respond
from tests.benchmarks.overhead.report import report
from tests.benchmarks.overhead.workloads import MAIN, WORKLOADS

GROUPS = {"main": list(MAIN), "all": list(WORKLOADS)}


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.overhead", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=[*GROUPS, *WORKLOADS], default=["main"])
    add("--contenders", nargs="+", choices=list(TITLES), default=list(TITLES))
    add("--sets", type=positive, default=4, help="sets of fresh processes (default: 4)")
    add("--rounds", type=positive, help="batches for each process (default: 40 for most workloads)")
    add(
        "--profile",
        nargs="?",
        const="",
        metavar="FILE",
        help="loop one contender on one workload in this process; with FILE, under cProfile",
    )
    add("--seconds", type=positive, default=10, help="length of that loop (default: 10)")
    options = parser.parse_args()
    named = (name for given in options.workloads for name in GROUPS.get(given, [given]))
    options.workloads = list(dict.fromkeys(named))
    if options.profile is not None:
        if len(options.workloads) > 1 or len(options.contenders) > 1:
            parser.error("--profile needs one name after --workloads and one after --contenders")
        if not applies(options.contenders[0], WORKLOADS[options.workloads[0]].library):
            parser.error("that contender cannot trace that workload")
    return options


def compare(options, provider_url):
    contenders = [each for each in TITLES if each == "control" or each in options.contenders]
    results = {name: {} for name in options.workloads}
    # Sets are the outer loop, so that a noisy minute does not fall on one workload alone.
    for number in range(1, options.sets + 1):
        for name, found in results.items():
            print(f"set {number} of {options.sets}: {name}", file=sys.stderr)
            rounds = options.rounds or WORKLOADS[name].rounds
            for each, turns in measure_set(name, contenders, rounds, provider_url).items():
                found.setdefault(each, []).append(turns)
    print(report(results, contenders))


def main():
    options = parse_arguments()
    with provider_process(respond) as url:
        if options.profile is None:
            compare(options, url)
        else:
            workload = WORKLOADS[options.workloads[0]]
            profile(options.contenders[0], workload, url, options.seconds, options.profile)


if __name__ == "__main__":
    main()

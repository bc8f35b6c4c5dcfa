"""Seeded synthetic latency traces, and the replay that scores a timeout controller on a trace.

A trace is a list of (request bytes, seconds).
"""

from bisect import bisect_left
from dataclasses import dataclass
from math import exp, inf, log, pi, sin
from random import Random
from statistics import median

WARM_UP = 100
NEIGHBOURS = 41


def replay(controller, trace):
    """The limit that each call was given. Of a cut call, the controller learns only the limit."""
    limits = []
    for size, seconds in trace:
        limit = controller.limit(size)
        controller.observe(size, min(seconds, limit), cut=seconds > limit)
        limits.append(limit)
    return limits


def count_cuts(trace, limits):
    return sum(seconds > limit for (_, seconds), limit in zip(trace, limits, strict=True))


def typical_waits(trace):
    """For each call, the median of the 41 calls nearest in size, or of all if sizes are equal."""
    by_size = sorted(trace, key=lambda call: call[0])
    sizes = [size for size, _ in by_size]
    if sizes[0] == sizes[-1]:
        return [median(seconds for _, seconds in trace)] * len(trace)

    def typical(size):
        at = bisect_left(sizes, size)
        around = by_size[max(at - NEIGHBOURS, 0) : at + NEIGHBOURS]
        nearest = sorted(around, key=lambda call: abs(call[0] - size))[:NEIGHBOURS]
        return median(seconds for _, seconds in nearest)

    return [typical(size) for size, _ in trace]


@dataclass
class Score:
    healthy_cut: float  # the share cut, of the calls within twice their typical wait
    all_cut: float
    patience: float  # the median of limit / typical wait


def score(controller, trace):
    calls = list(zip(trace, replay(controller, trace), typical_waits(trace), strict=True))[WARM_UP:]
    healthy = [seconds > limit for (_, seconds), limit, typical in calls if seconds <= 2 * typical]
    return Score(
        healthy_cut=sum(healthy) / len(healthy),
        all_cut=sum(seconds > limit for (_, seconds), limit, _ in calls) / len(calls),
        patience=median(limit / typical for _, limit, typical in calls),
    )


def slowed(trace, start, stop, factor):
    return [
        (size, seconds * factor if start <= index < stop else seconds)
        for index, (size, seconds) in enumerate(trace)
    ]


def any_size(random, _index):
    return int(exp(random.uniform(log(100), log(400_000))))


def linear(_random, _index, size):
    return 1.2 + size / 40_000


def synthetic(wait=linear, size=any_size, spread=0.2, dead=0.02, calls=1500, seed=0):
    """`wait` with log-normal noise of sigma `spread`; a share `dead` of calls never answers."""
    random = Random(seed)
    trace = []
    for index in range(calls):
        bytes_ = size(random, index)
        seconds = wait(random, index, bytes_) * random.lognormvariate(0, spread)
        trace.append((bytes_, inf if random.random() < dead else seconds))
    return trace


def _cached(hits):
    return lambda r, _, size: 1.2 + size / (400_000 if r.random() < hits else 15_000)


def _long_prompt(random, _index):
    return random.randrange(60_000, 120_000)


# Each is a set of arguments for `synthetic`.
SHAPES = {
    "narrow spread": {"spread": 0.1},
    "medium spread": {"spread": 0.3},
    "wide spread": {"spread": 0.6},
    "flat in size": {"wait": lambda r, i, size: 1.5},
    "superlinear in size": {"wait": lambda r, i, size: 1.2 + (size / 90_000) ** 2},
    "fast, near the floor": {"wait": lambda r, i, size: 0.6 + size / 400_000},
    "slow drift": {"wait": lambda r, i, size: linear(r, i, size) * 1.3 ** sin(i * pi / 400)},
    "rare huge prompts": {
        "size": lambda r, i: 500_000 if r.random() < 0.02 else r.randrange(500, 3000)
    },
    "ever larger prompts": {"size": lambda r, i: int(500 * 1.0046**i)},
    "10% dead calls": {"dead": 0.1},
    "prompt cache, 50% hits": {"wait": _cached(0.5), "size": _long_prompt},
    "prompt cache, 80% hits": {"wait": _cached(0.8), "size": _long_prompt},
    "heavy-tailed reasoning": {"wait": lambda r, i, size: 1 + 2 * r.paretovariate(1.5)},
}

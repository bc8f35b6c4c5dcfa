"""What is learned for each provider, model and reasoning effort, from the attempts' records."""

from collections.abc import Iterator
from functools import cache

from llmtrace import _settings
from llmtrace._core.adaptive import AdaptiveTimeout
from llmtrace._core.chain import first_try
from llmtrace._core.fit import RecentTimes
from llmtrace._core.policy import Rules
from llmtrace._core.records import AttemptRecord
from llmtrace._core.rule_of_thumb import RuleOfThumb
from llmtrace._core.sizes import TYPICAL_SIZES
from llmtrace._safety import after_fork, guarded
from llmtrace._sinks import catalog
from llmtrace._sinks.metrics import FLAG
from llmtrace._sinks.store import REFRESHERS
from llmtrace._tables import Table, publish_highest
from llmtrace._timers import in_background

Key = tuple[str, str, str]
# Gaps do not depend on the prompt, so they are all learned at one size.
IDLE_SIZE = 1_000
TOTAL_CEILING = 600.0

_fleet: dict[Key, list[tuple[int, float]]] = {}


class Tuner:
    """One controller, and whether its limit has been applied or only published."""

    def __init__(self, key: Key, phase: str, floor: float, ceiling: float) -> None:
        self.key = key
        self.phase = phase
        self.used_as: set[bool] = set()
        self.controller: AdaptiveTimeout | RuleOfThumb
        if phase != "first_token":
            self.controller = AdaptiveTimeout(floor=floor, ceiling=ceiling, initial=ceiling)
            return
        if _settings.current().controller == "rule_of_thumb":
            self.controller = RuleOfThumb()
        else:
            initial = first_try(Rules(first_token_floor=floor, first_token_ceiling=ceiling))
            self.controller = AdaptiveTimeout(floor=floor, ceiling=ceiling, initial=initial)
        self.warm()

    def warm(self) -> None:
        if self.phase == "first_token" and self.key in _fleet:
            self.controller.seed(_fleet[self.key])

    def learn(self, size: int, seconds: float, unfinished: bool, enforced: bool) -> None:
        self.used_as.add(enforced)
        over = seconds >= self.controller.limit(size) - 0.005
        if over:
            catalog.LIMIT_CUTS.labels(*self.key[:2], self.phase, FLAG[enforced]).inc()
        # A wait that something else ended below the limit says nothing about the limit.
        if over or not unfinished:
            self.controller.observe(size, max(0.0, seconds), unfinished)


class Series:
    def __init__(self, key: Key) -> None:
        warm_from_fleet()
        self.tuners: Table[tuple[str, float, float], Tuner] = Table(lambda of: Tuner(key, *of))
        # First tokens for streams, and totals for the rest.
        self.recent = {True: RecentTimes(), False: RecentTimes()}

    def first_token(self, rules: Rules) -> Tuner:
        return self.tuners["first_token", rules.first_token_floor, rules.first_token_ceiling]

    def idle(self, rules: Rules) -> Tuner:
        return self.tuners["idle", rules.idle_floor, rules.idle_ceiling]

    @guarded
    def learn(self, record: AttemptRecord, rules: Rules, streamed: bool, waited: float) -> None:
        """`waited` is the attempt's last wait, which a timeout left unfinished."""
        outcome, enforced, end = record.outcome, record.target.enforced, record.start + record.total
        if not streamed:
            if outcome == "ok":
                self.recent[False].add(end, waited)
            if outcome == "ok" or outcome == "total_timeout":
                total = self.tuners["total", rules.first_token_floor, TOTAL_CEILING]
                total.learn(record.size, waited, outcome != "ok", False)
            return
        applied = enforced and rules.first_token == "adaptive"
        if record.first_token is not None:
            self.recent[True].add(end, record.first_token)
            self.first_token(rules).learn(record.size, record.first_token, False, applied)
        elif outcome in ("first_token_timeout", "budget", "cancelled"):
            self.first_token(rules).learn(record.size, waited, True, applied)
        if record.idle is not None and outcome in ("ok", "idle_timeout"):
            applied = enforced and rules.idle == "adaptive"
            self.idle(rules).learn(IDLE_SIZE, record.idle, outcome != "ok", applied)


all_series: Table[Key, Series] = Table(Series)


@after_fork
def _start_afresh() -> None:
    # A controller's lock may be held, and the parent's fetch may have been under way.
    all_series.clear()
    if not _fleet:
        _fetch.cache_clear()


def warm_from_fleet() -> None:
    if url := _settings.current().prometheus_url:
        _fetch(url)


@cache
def _fetch(prometheus_url: str) -> None:
    def fetch() -> None:
        _fleet.update(fleet_samples(prometheus_url))
        for tuner in _tuners():
            tuner.warm()

    # Imported here, since a fork in the middle of an import on another thread can deadlock.
    from llmtrace._fleet import fleet_samples

    in_background(fetch)


def _tuners() -> Iterator[Tuner]:
    for series in list(all_series.values()):
        yield from list(series.tuners.values())


def _publish_limits() -> None:
    limits, overloads = [], []
    for tuner in _tuners():
        provider, model, effort = tuner.key
        for enforced in list(tuner.used_as):
            labels = provider, model, tuner.phase, FLAG[enforced]
            controller, idle = tuner.controller, tuner.phase == "idle"
            overloads.append((labels, float(controller.overloaded)))
            for size_class, size in TYPICAL_SIZES.items():
                limit = controller.limit(IDLE_SIZE if idle else size)
                limits.append(((*labels, size_class, effort), limit))
    publish_highest(catalog.LIMIT, limits)
    publish_highest(catalog.LIMIT_OVERLOADED, overloads)


REFRESHERS.append(_publish_limits)

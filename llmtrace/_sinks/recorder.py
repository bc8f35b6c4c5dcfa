"""Keeps recent requests and the calls in flight, and draws them up only when asked."""

from collections import deque
from collections.abc import Iterator
from time import monotonic, time
from typing import Protocol

from llmtrace._core.reasons import WITHDRAWN
from llmtrace._core.records import AttemptRecord, BudgetRecord, StepRecord
from llmtrace._safety import after_fork, guarded
from llmtrace._sinks.status import Bar, InFlight, Status, Waterfall

MAX_BARS = 200
MAX_NAMES = 200
ALWAYS_SLOW_SECONDS = 30.0
# Kinds that only hold other steps, and so explain no time themselves.
CONTAINERS = frozenset({"budget", "chain", "agent"})

# The start times of a step's ancestors and its own: sorting by it lays out the tree.
Path = tuple[float, ...]


class Journal:
    """The records of one request."""

    __slots__ = ("budget", "dropped", "entries", "flags", "request_id")

    def __init__(self, request_id: str | None) -> None:
        self.request_id = request_id
        self.entries: list[tuple[Path, AttemptRecord | StepRecord]] = []
        self.flags: set[str] = set()
        self.budget: BudgetRecord | None = None
        self.dropped = 0

    def add(self, path: Path, record: AttemptRecord | StepRecord) -> None:
        if len(self.entries) < MAX_BARS or len(path) == 1:
            self.entries.append((path, record))
        else:
            self.dropped += 1


class Flying(Protocol):
    def describe(self, now: float) -> InFlight: ...


in_flight: set[Flying] = set()
_notable: deque[tuple[Journal, str, float, float, str]] = deque(maxlen=50)
_ordinary: deque[tuple[Journal, str, float, float, str]] = deque(maxlen=10)
_typical_seconds: dict[str, float] = {}


@after_fork
def _forget() -> None:
    in_flight.clear()
    _notable.clear()
    _ordinary.clear()


@guarded
def keep(journal: Journal, name: str, start: float, seconds: float, outcome: str) -> None:
    """File a finished request. Slow is three times the usual for its name, and a second or more."""
    typical = _typical_seconds.get(name, seconds)
    if len(_typical_seconds) >= MAX_NAMES:
        _typical_seconds.clear()
    _typical_seconds[name] = typical + (seconds - typical) / 20
    if seconds >= ALWAYS_SLOW_SECONDS or (seconds >= 1 and seconds > 3 * typical):
        journal.flags.add("slow")
    if outcome != "ok" and outcome not in WITHDRAWN:
        journal.flags.add("failed")
    (_notable if journal.flags else _ordinary).append((journal, name, start, seconds, outcome))


def status() -> Status:
    now = monotonic()
    calls = sorted((call.describe(now) for call in list(in_flight)), key=lambda call: -call.age)
    kept = sorted([*_notable.copy(), *_ordinary.copy()], key=lambda request: -request[2])
    return Status(tuple(calls[:MAX_BARS]), tuple(_waterfall(*request) for request in kept))


def _waterfall(
    journal: Journal, name: str, start: float, seconds: float, outcome: str
) -> Waterfall:
    entries = sorted(journal.entries, key=lambda entry: entry[0])
    bars = tuple(bar for path, record in entries for bar in _bars(len(path) - 1, record, start))
    trace_id = f"{entries[0][1].trace_id:032x}"
    budget = journal.budget
    return Waterfall(
        trace_id=trace_id,
        request_id=journal.request_id or trace_id,
        name=name,
        unix_time=time() - (monotonic() - start),
        seconds=seconds,
        outcome=outcome,
        bars=bars,
        flags=tuple(sorted(journal.flags)),
        budget=budget.seconds if budget else None,
        warned_at=budget.warned_at - start if budget and budget.warned_at else None,
        # With bars missing, a gap would prove nothing.
        unaccounted=() if journal.dropped else tuple(_gaps(bars, seconds)),
        bars_dropped=journal.dropped,
    )


def _bars(depth: int, record: AttemptRecord | StepRecord, origin: float) -> Iterator[Bar]:
    start = record.start - origin
    if isinstance(record, StepRecord):
        note = record.error_type or ""
        yield Bar(record.name, record.kind, depth, start, record.total, record.outcome, note=note)
        return
    number = 1
    if retry := record.retry:
        number, note = retry.attempt, f"{retry.reason}, retried by {retry.by}"
        yield Bar(
            "backoff", "backoff", depth, start - retry.backoff, retry.backoff, "ok", note=note
        )
    queue, connect = record.pool_wait or 0.0, record.connect or 0.0
    phases = {"queue": queue, "connect": connect}
    if record.first_token is not None:
        phases["first token"] = record.first_token - connect
        rest = "stream"
    else:
        rest = "reply" if record.consumer is None else "first token"
    phases[rest] = record.total - sum(phases.values())
    shown = tuple(phase for phase in phases.items() if phase[1] > 0)
    note = f"HTTP {record.status}" if record.status and record.status >= 300 else ""
    name = record.target.model
    yield Bar(name, "model", depth, start, record.total, record.outcome, number, shown, note)


def _gaps(bars: tuple[Bar, ...], seconds: float) -> Iterator[tuple[float, float]]:
    covered = 0.0
    spans = sorted((bar.start, bar.seconds) for bar in bars if bar.kind not in CONTAINERS)
    for start, length in [*spans, (seconds, 0.0)]:
        if min(start, seconds) - covered > 0.001:
            yield covered, min(start, seconds) - covered
        covered = max(covered, start + length)

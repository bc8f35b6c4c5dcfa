"""What the status page shows of one process, beside its metrics. All times are in seconds."""

from msgspec import Struct


class Bar(Struct, frozen=True):
    """One row of a waterfall. `start` counts from the start of its request.

    `kind` is budget, stage, chain, agent, tool, retriever, http, model or backoff. A model bar is
    one attempt, and its `phases` (queue, connect, first token, stream or reply) lie end to end.
    """

    name: str
    kind: str
    depth: int
    start: float
    seconds: float
    outcome: str
    attempt: int = 1
    phases: tuple[tuple[str, float], ...] = ()
    note: str = ""


class Waterfall(Struct, frozen=True):
    """A finished request: an outermost budget, stage, chain or call, and all inside it."""

    trace_id: str
    request_id: str
    name: str
    unix_time: float
    seconds: float
    outcome: str
    bars: tuple[Bar, ...]
    # Why it was kept: any of slow, failed, warned and retried. Empty for an ordinary request.
    flags: tuple[str, ...] = ()
    budget: float | None = None
    warned_at: float | None = None
    # The start and length of each stretch that no step accounts for.
    unaccounted: tuple[tuple[float, float], ...] = ()
    bars_dropped: int = 0


class InFlight(Struct, frozen=True):
    """`waiting_for` is slot, connection, connect, first token, next token, reply or reader."""

    trace_id: str
    provider: str
    model: str
    policy: str
    attempt: int
    age: float
    waiting_for: str
    waited: float


class Status(Struct, frozen=True):
    in_flight: tuple[InFlight, ...] = ()
    requests: tuple[Waterfall, ...] = ()

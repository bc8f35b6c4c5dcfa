"""The phases of one HTTP request.

At any moment either the provider or the reader holds things up. `asked` is when the reader last
asked for bytes, and 0 while it has not. Only time after `asked` counts as waiting.
"""

from collections.abc import Sequence
from operator import sub
from typing import Literal

from llmtrace._core.reasons import Reason


class Timeline:
    __slots__ = (
        "arrived",
        "asked",
        "connect",
        "consumer",
        "finished",
        "first_chunk",
        "first_token",
        "idle",
        "pool_wait",
        "stage",
        "start",
        "wait",
    )

    def __init__(self, start: float) -> None:
        self.start = self.asked = self.arrived = start
        self.stage: Literal["connection", "connect", "sent"] = "connection"
        self.pool_wait: float | None = None
        self.connect: float | None = None
        self.first_chunk: float | None = None
        self.first_token: float | None = None
        self.idle = self.consumer = 0.0
        # The wait since the last output, up to the last arrival.
        self.wait = 0.0
        self.finished = False

    def got_connection(self, now: float) -> None:
        """The pool has given way, and the wait for the provider starts."""
        if self.stage == "connection":
            self.pool_wait = now - self.start
            self.asked = self.arrived = now
            self.stage = "connect"

    def sent(self, now: float) -> None:
        if self.stage == "connect":
            self.connect = now - self.asked
        self.got_connection(now)
        self.stage = "sent"

    def arrive(self, now: float, output: int) -> None:
        asked = self.asked
        self.consumer += asked - self.arrived
        self.arrived = now
        self.asked = 0.0
        wait = self.wait + (now - asked)
        if not output:
            self.wait = wait
            return
        self.wait = 0.0
        if self.first_token is None:
            self.first_token = wait
        elif wait > self.idle:
            self.idle = wait

    def add_outputs(self, asked: Sequence[float], arrived: Sequence[float]) -> None:
        """Outputs in a row, straight after an earlier one."""
        waits = list(map(sub, arrived, asked))
        self.consumer += arrived[-1] - self.arrived - sum(waits)
        self.arrived = arrived[-1]
        self.idle = max(self.idle, *waits)

    def waited(self, now: float) -> float:
        return self.wait + (now - self.asked) if self.asked else self.wait

    def finish(self, now: float) -> None:
        """The answer is over, so no later wait is idle time."""
        if not self.finished and self.first_token is not None:
            self.idle = max(self.idle, self.waited(now))
        self.finished = True

    def consumer_time(self, now: float) -> float:
        return self.consumer + (self.asked or now) - self.arrived

    def read_timeout_reason(self, streamed: bool) -> Reason:
        if not streamed:
            return "total_timeout"
        return "first_token_timeout" if self.first_token is None else "idle_timeout"

    def waiting_for(self, streamed: bool) -> str:
        if self.stage != "sent":
            return self.stage
        if not self.asked:
            return "reader"
        if not streamed:
            return "reply"
        return "first token" if self.first_token is None else "next token"

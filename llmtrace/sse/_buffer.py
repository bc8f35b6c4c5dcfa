"""What lies between the task that generates an answer and the connections that send it.

A stream is a list of events that only grows. It is kept whole, so a client of any speed can
resume at any point; what bounds it is a limit on the answer's size.
"""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, NamedTuple, Self

from msgspec import Meta

BATCH = 500
Bytes = Annotated[int, Meta(ge=1, description="a number of bytes, 1 or more")]

log = logging.getLogger("llmtrace.sse")


class Event(NamedTuple):
    name: str
    data: str

    @classmethod
    def of(cls, name: str, **fields: object) -> Self:
        # JSON in ASCII: SSE itself would change line ends and drop a leading space.
        return cls(name, json.dumps(fields, separators=(",", ":")))

    @property
    def is_last(self) -> bool:
        return self.name in ("done", "error")


class Gone(Exception):
    """The stream cannot go on, now or later."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Unavailable(Exception):
    """The buffer cannot be reached, for now."""


class Buffer(ABC):
    @abstractmethod
    async def write(self, stream: str, start: int, events: Sequence[Event]) -> bool:
        """Put events at position `start`; 0 creates the stream. Safe to repeat if Unavailable.

        Every write, of no events too, shows that the producer lives. Returns whether the stream
        was touched since the last one.
        """

    @abstractmethod
    async def touch(self, stream: str) -> None:
        """Note that a client is connected."""

    @abstractmethod
    def follow(self, stream: str, start: int) -> AsyncGenerator[Sequence[Event], None]:
        """Yield the events from position `start` in batches, waiting for each."""

    @abstractmethod
    async def aclose(self) -> None:
        """Free what this process holds."""

"""What the fake provider received."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

Ending = Literal["complete", "client_closed", "faulted"]


@dataclass(eq=False, slots=True)
class Request:
    """One HTTP request. `ended` is None while its reply is in progress."""

    method: str
    path: str
    query: str
    headers: dict[str, str] = field(repr=False)
    body: bytes = field(repr=False)
    model: str | None = None
    stream: bool = False
    ended: Ending | None = None

    @property
    def json(self) -> Any:
        """The parsed body, or None if it is not JSON."""
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError):
            return None

"""Frees the connections that httpcore 1 loses to an asyncio cancellation.

Its clean-up is shielded from anyio's cancellations only. One of asyncio's that lands in it leaves a
connection busy for ever with no request, and enough of those fill the pool.
"""

from contextvars import Context
from typing import Any

from llmtrace._loops import Interruptible
from llmtrace._safety import guarded


@guarded
def free_lost_connections(pool: Any, loop: Interruptible) -> None:
    if type(pool).__module__.partition(".")[0] != "httpcore":
        return
    in_use = {request.connection for request in pool._requests}
    lost = [each for each in pool.connections if each not in in_use and not each.is_idle()]
    if not lost:
        return
    for connection in lost:
        pool._connections.remove(connection)
    closing = lost + pool._assign_requests_to_connections()
    # In a task of its own, which the next cancellation cannot reach.
    loop.spawn(lambda: pool._close_connections(closing), Context())

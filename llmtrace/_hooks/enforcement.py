"""A request under a budget or a policy, from admission to the reply that the caller gets.

Under a policy the reply is held back until its first output, so that any failure before then can
be retried unseen.
"""

from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic
from typing import Any

from msgspec import Struct

from llmtrace._errors import outcome_of
from llmtrace._hooks.attempt import Attempt
from llmtrace._hooks.exchange import Exchange
from llmtrace._hooks.links import Link
from llmtrace._hooks.sdk_loops import SdkLoop
from llmtrace._sinks import recorder

# Past either, the reply is handed over as it comes, and is not retried.
MAX_HELD_BYTES = 8 << 20
MAX_HELD_CHUNKS = 50_000


class Ended(Struct):
    """How a call ended, to be told again if its SDK does not take no for an answer."""

    loop: SdkLoop
    error: Exception | None
    status: int = 0
    headers: Any = None
    body: bytes = b""

    def repeat(self, request: Any, loop: SdkLoop) -> Any:
        self.loop = loop
        if self.error is not None:
            raise self.error
        stream = loop.http.ByteStream(self.body)
        response = loop.http.Response(self.status, headers=self.headers, stream=stream)
        response.request = request
        loop.stop(response.headers)
        return response


ended: ContextVar[Ended | None] = ContextVar("llmtrace_ended", default=None)


async def perform(
    exchange: Exchange, new_link: type[Link], send: Callable[[], Any]
) -> tuple[Any, Link]:
    """The response, and the link that reads the rest of it."""
    if reason := exchange.refusal():
        raise exchange.refuse(reason)
    if isinstance(exchange, Attempt) and exchange.enforced:
        return await _under_policy(exchange, new_link, send)
    link = new_link(exchange)
    try:
        return await link.send(send), link
    except Exception as error:
        if (final := exchange.error_for_sdk(error)) is error:
            raise
        raise final from error


async def _under_policy(
    attempt: Attempt, new_link: type[Link], send: Callable[[], Any]
) -> tuple[Any, Link]:
    call = attempt.call
    if call.rules.max_concurrent is not None:
        await _take_slot(attempt, call.rules.max_concurrent, new_link)
    while True:
        link = new_link(attempt)
        try:
            response = await link.send(send)
            await _hold(attempt, link)
        except Exception as error:
            if call.retry_wait is None:
                _stop_sdk(attempt, Ended(attempt.sdk_loop(), error))
                if (final := attempt.error_for_sdk(error)) is error:
                    raise
                raise final from error
        else:
            if attempt.outcome is None or call.retry_wait is None:
                attempt.withheld = False
                if response.status_code >= 400:
                    reply = response.status_code, response.headers.copy(), b"".join(link.held)
                    _stop_sdk(attempt, Ended(attempt.sdk_loop(), None, *reply))
                return response, link
        try:
            await link.close()
            await new_link.pause().wait(call.retry_wait)
        except BaseException as error:
            call.conclude(outcome_of(error))
            raise
        attempt = call.retry(attempt.request, attempt.sent, "llmtrace")


async def _take_slot(attempt: Attempt, slots: int, new_link: type[Link]) -> None:
    call, pause = attempt.call, new_link.pause()
    if call.enter_gate(slots, pause.wake):
        return
    recorder.in_flight.add(attempt)
    total = call.rules.total if attempt.streamed else call.rules.total_unstreamed
    try:
        await pause.wait(min(call.latest_end() - monotonic(), total, attempt.own_timeout("pool")))
    except BaseException as error:
        call.stop_queueing(pause.wake)
        attempt.fail(error)
        raise
    if reason := attempt.refusal() if call.stop_queueing(pause.wake) else "pool_timeout":
        raise attempt.refuse(reason)


async def _hold(attempt: Attempt, link: Link) -> None:
    size = 0
    while attempt.worth_holding() and size < MAX_HELD_BYTES and len(link.held) < MAX_HELD_CHUNKS:
        chunk = await link.read()
        if chunk is None:
            return
        link.held.append(chunk)
        size += len(chunk)


def _stop_sdk(attempt: Attempt, ending: Ended) -> None:
    attempt.stop_sdk(ending.loop)
    if attempt.stopped_loop is not None and ending.loop.retries_left > 0:
        ended.set(ending)

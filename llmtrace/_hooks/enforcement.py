"""A request under a budget or a policy, from admission to the reply that the caller gets.

Under a policy the reply is held back until its first output, so that any failure before then can
be retried unseen.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import Any, cast

from msgspec import Struct

from llmtrace._errors import outcome_of
from llmtrace._hooks.attempt import Attempt
from llmtrace._hooks.bodies import Body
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
    # Status, headers and body.
    reply: tuple[int, Any, bytes] = 0, None, b""

    def repeat(self, request: Any, loop: SdkLoop) -> Any:
        self.loop = loop
        if self.error is not None:
            raise self.error
        status, headers, body = self.reply
        response = loop.http.Response(status, headers=headers, stream=loop.http.ByteStream(body))
        response.request = request
        loop.stop(response.headers, None)
        return response


ended: ContextVar[Ended | None] = ContextVar("llmtrace_ended", default=None)


async def perform(
    exchange: Exchange,
    new_link: type[Link],
    body: type[Body],
    send: Callable[..., Any],
    client: Any,
) -> Any:
    """The response for the caller."""
    if reason := exchange.refusal():
        raise exchange.refuse(reason)
    request = exchange.request
    pool = getattr(client._transport_for_url(request.url), "_pool", None)
    call = exchange.call if isinstance(exchange, Attempt) and exchange.enforced else None
    if call is not None and call.rules.max_concurrent is not None:
        await _take_slot(cast("Attempt", exchange), call.rules.max_concurrent, new_link)
    try:
        while True:
            exchange.pool = pool
            link = new_link(exchange)
            try:
                response = await link.send(partial(send, client, request))
                await _hold(exchange, link)
            except Exception as error:
                if call is None or call.retry_wait is None:
                    _release(exchange, link, None, error)
                    raise
            else:
                if call is None or call.retry_wait is None or exchange.outcome is None:
                    _release(exchange, link, response, None)
                    return body.stand_in(response, exchange, link)
            await link.close()
            await new_link.pause().wait(call.retry_wait)
            exchange = call.retry(request, exchange.sent, "llmtrace")
    except BaseException as error:
        # Cancelled between two attempts. Otherwise the call is over already.
        if call is not None and not call.over:
            call.conclude(outcome_of(error))
        raise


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


async def _hold(exchange: Exchange, link: Link) -> None:
    size = 0
    while exchange.worth_holding() and size < MAX_HELD_BYTES and len(link.held) < MAX_HELD_CHUNKS:
        chunk = await link.read()
        if chunk is None:
            return
        link.held.append(chunk)
        size += len(chunk)


def _release(exchange: Exchange, link: Link, response: Any, error: Exception | None) -> None:
    """Hand over what was held. If it is a failure, the SDK must not retry it as well."""
    if not exchange.withheld:
        return
    exchange.withheld = False
    if error is None and response.status_code < 400:
        return
    ending = Ended(exchange.sdk_loop(), error)
    if error is None:
        ending.reply = response.status_code, response.headers.copy(), b"".join(link.held)
    exchange.stop_sdk(ending.loop, error)
    if exchange.sdk_stopped and ending.loop.retries_left > 0:
        ended.set(ending)

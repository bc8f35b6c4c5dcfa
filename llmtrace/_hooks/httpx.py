"""The patch on httpx and httpx2, with its blocking and its async driver.

`_send_single_request` sits below redirects and authentication, and above every transport and
OpenTelemetry's own patch. openai changes its behaviour if `send` itself is wrapped.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llmtrace import _settings, _timers
from llmtrace._hooks import other_calls, sdk_loops
from llmtrace._hooks.attempt import Attempt
from llmtrace._hooks.bodies import AsyncBody, BlockingBody
from llmtrace._hooks.call import ModelCall, awaited
from llmtrace._hooks.enforcement import Ended, ended, perform
from llmtrace._hooks.exchange import Exchange
from llmtrace._hooks.headers import by_name
from llmtrace._hooks.links import AsyncLink, BlockingLink
from llmtrace._hooks.patches import patches
from llmtrace._hooks.plain import PlainExchange
from llmtrace._loops import run_blocking
from llmtrace._safety import guarded
from llmtrace._scope import current_scope
from llmtrace._wire import recognise


def install(http: Any) -> None:
    patches.wrap(http.Client, "_send_single_request", partial(_blocking_driver, http))
    patches.wrap(http.AsyncClient, "_send_single_request", partial(_async_driver, http))


def _blocking_driver(http: Any, send: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    body: Any = type("BlockingBody", (BlockingBody, http.SyncByteStream), {})

    def drive(client: Any, request: Any, exchange: Exchange | None) -> Any:
        if exchange is None:
            return send(client, request)
        if exchange.limits is not None:
            return run_blocking(perform(exchange, BlockingLink, body, send, client))
        exchange.before_send(exchange.trace)
        try:
            response = send(client, request)
        except BaseException as error:
            exchange.after_send()
            exchange.fail(error)
            raise
        exchange.after_send()
        exchange.responded(response)
        return body.stand_in(response, exchange)

    def send_single_request(client: Any, request: Any) -> Any:
        return _dispatch(http, client, request, drive)

    return send_single_request


def _async_driver(http: Any, send: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    body: Any = type("AsyncBody", (AsyncBody, http.AsyncByteStream), {})

    async def drive(client: Any, request: Any, exchange: Exchange | None) -> Any:
        if exchange is None:
            return await send(client, request)
        if exchange.limits is not None:
            return await perform(exchange, AsyncLink, body, send, client)
        exchange.before_send(exchange.trace_async)
        try:
            response = await send(client, request)
        except BaseException as error:
            exchange.after_send()
            exchange.fail(error)
            raise
        exchange.after_send()
        exchange.responded(response)
        return body.stand_in(response, exchange)

    async def send_single_request(client: Any, request: Any) -> Any:
        response = _dispatch(http, client, request, drive)
        return response if isinstance(response, http.Response) else await response

    return send_single_request


def _dispatch(http: Any, client: Any, request: Any, drive: Callable[..., Any]) -> Any:
    """A response, or whatever `drive` gives for one."""
    if not patches.active:
        return drive(client, request, None)
    found = _begin_model_call(http, request)
    if isinstance(found, Ended):
        return found.repeat(request, sdk_loops.find(http, request, by_name(request.headers)))
    if found is not None:
        return drive(client, request, found)

    def plain() -> Any:
        return drive(client, request, _begin_plain(http, request))

    return (other_calls.traced(http, client, request, plain) or plain)()


@guarded
def _begin_model_call(http: Any, request: Any) -> Attempt | Ended | None:
    if request.method != "POST":
        return None
    # The URL's public properties would decode and join what is needed here as it is.
    url = request.url._uri_reference
    in_memory = isinstance(request.stream, http.ByteStream)
    model_request = recognise(url.host, url.path, request.stream._stream if in_memory else b"")
    if model_request is None or not _settings.current().has_models_at(url.host):
        return None
    sent = by_name(request.headers)
    if (ending := ended.get()) is not None:
        if ending.loop.resends(request, sent):
            return ending
        ended.set(None)
    if (earlier := awaited.get()) is not None:
        awaited.set(None)
        _timers.cancel(earlier.timer)
        if earlier.loop.resends(request, sent) and not earlier.call.over:
            return earlier.call.retry(request, sent, "sdk")
        earlier.call.give_up()
    scope = current_scope.get()
    if scope.run is not None:
        scope.run.claim()
    port = url.port or (443 if url.scheme == "https" else 80)
    call = ModelCall(http, model_request, url.host, port, scope)
    return Attempt(call, request, sent, call.span, None)


@guarded
def _begin_plain(http: Any, request: Any) -> Exchange:
    sent, scope = by_name(request.headers), current_scope.get()
    return PlainExchange(http, request, sent, request.url.host, scope)

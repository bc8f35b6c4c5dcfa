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
from llmtrace._hooks.exchange import Exchange, PlainExchange
from llmtrace._hooks.headers import by_name
from llmtrace._hooks.links import AsyncLink, BlockingLink
from llmtrace._hooks.patches import patches
from llmtrace._loops import run_blocking
from llmtrace._safety import guarded
from llmtrace._scope import current_scope
from llmtrace._wire import recognise


def install(http: Any) -> None:
    patches.wrap(http.Client, "_send_single_request", partial(_blocking_driver, http))
    patches.wrap(http.AsyncClient, "_send_single_request", partial(_async_driver, http))


def _blocking_driver(http: Any, send: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    body = type("LlmtraceStream", (BlockingBody, http.SyncByteStream), {})

    def drive(client: Any, request: Any, exchange: Exchange | None = None) -> Any:
        exchange = exchange or _begin_plain(http, request)
        link = None
        if exchange is not None and exchange.limits is not None:
            exchange.pooled = _is_pooled(client, request)
            response, link = run_blocking(
                perform(exchange, BlockingLink, partial(send, client, request))
            )
            exchange = link.exchange
        elif exchange is not None and _before_send(exchange, exchange.trace):
            try:
                response = send(client, request)
            except BaseException as error:
                _after_error(exchange, error)
                raise
            _after_response(exchange, response)
        else:
            return send(client, request)
        return _watch(response, body, exchange, link)

    def send_single_request(client: Any, request: Any) -> Any:
        if not patches.active:
            return send(client, request)
        found = _begin_model_call(http, request)
        if found is None:
            plain = partial(drive, client, request)
            return (_traced(http, client, request, plain) or plain)()
        return (
            _repeat(found, http, request)
            if isinstance(found, Ended)
            else drive(client, request, found)
        )

    return send_single_request


def _async_driver(http: Any, send: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    body = type("LlmtraceAsyncStream", (AsyncBody, http.AsyncByteStream), {})

    async def drive(client: Any, request: Any, exchange: Exchange | None = None) -> Any:
        exchange = exchange or _begin_plain(http, request)
        link = None
        if exchange is not None and exchange.limits is not None:
            exchange.pooled = _is_pooled(client, request)
            response, link = await perform(exchange, AsyncLink, partial(send, client, request))
            exchange = link.exchange
        elif exchange is not None and _before_send(exchange, exchange.trace_async):
            try:
                response = await send(client, request)
            except BaseException as error:
                _after_error(exchange, error)
                raise
            _after_response(exchange, response)
        else:
            return await send(client, request)
        return _watch(response, body, exchange, link)

    async def send_single_request(client: Any, request: Any) -> Any:
        if not patches.active:
            return await send(client, request)
        found = _begin_model_call(http, request)
        if found is None:
            plain = partial(drive, client, request)
            return await (_traced(http, client, request, plain) or plain)()
        if isinstance(found, Ended):
            return _repeat(found, http, request)
        return await drive(client, request, found)

    return send_single_request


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


_traced = guarded(other_calls.traced)


def _repeat(ending: Ended, http: Any, request: Any) -> Any:
    return ending.repeat(request, sdk_loops.find(http, request, by_name(request.headers)))


def _is_pooled(client: Any, request: Any) -> bool:
    return hasattr(client._transport_for_url(request.url), "_pool")


@guarded
def _before_send(exchange: Exchange, trace: Any) -> bool:
    exchange.before_send(trace)
    return True


@guarded
def _after_error(exchange: Exchange, error: BaseException) -> None:
    exchange.after_send()
    exchange.fail(error)


@guarded
def _after_response(exchange: Exchange, response: Any) -> None:
    exchange.after_send()
    if exchange.watched:
        exchange.responded(response)


def _watch(response: Any, body: type, exchange: Exchange, link: Any) -> Any:
    # After a 101 the connection belongs to whoever asked for the upgrade.
    if exchange.watched and not response.is_closed and response.status_code != 101:
        response.stream = body(response.stream, exchange, link)
    return response

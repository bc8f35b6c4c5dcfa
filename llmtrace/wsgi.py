"""A budget for each HTTP request of a WSGI application, such as Flask."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

from llmtrace._generators import isolated
from llmtrace._requests import (
    OUT_OF_TIME,
    OUT_OF_TIME_HEADERS,
    Middleware,
    is_out_of_time,
    trace_header,
)

__all__ = ["BudgetMiddleware"]

Environ = dict[str, Any]
StartResponse = Callable[..., Callable[[bytes], object]]


class BudgetMiddleware(Middleware):
    """`app.wsgi_app = BudgetMiddleware(app.wsgi_app, seconds=75)`."""

    def __call__(self, environ: Environ, start_response: StartResponse) -> Iterable[bytes]:
        if self.skips(environ.get("PATH_INFO", "")):
            return self.app(environ, start_response)  # type: ignore[no-any-return]
        chunks = isolated(self._respond(environ, start_response), copy_context())
        # The application runs now, as it would without the middleware.
        next(chunks)
        return chunks

    def _respond(self, environ: Environ, start_response: StartResponse) -> Generator[bytes]:
        """Yields once when the application has returned, and then its body."""
        headers = {
            key[5:].lower().replace("_", "-"): value
            for key, value in environ.items()
            if key.startswith("HTTP_")
        }
        code, out_of_time, returned, sent = 0, False, False, False

        def start(status: str, headers: list[tuple[str, str]], *error: Any) -> Any:
            return start_response(status, [*headers, *trace_header(running)], *error)

        def start_unless_late(status: str, headers: list[tuple[str, str]], *error: Any) -> Any:
            nonlocal code, out_of_time
            # Flask forgets the route when the view returns, so the name is settled now.
            running.name  # noqa: B018
            if out_of_time := is_out_of_time(running, int(status[:3])):
                return lambda data: None
            code = int(status[:3])
            return start(status, headers, *error)

        with self.budget_for(
            environ["REQUEST_METHOD"], headers, lambda: _route(environ)
        ) as running:
            caught: tuple[Any, ...] = ()
            try:
                with _closing(self.app(environ, start_unless_late)) as body:
                    returned = True
                    yield b""
                    for chunk in body:
                        if out_of_time:
                            break
                        sent = True
                        yield chunk
                    # Before close(), where a framework runs its work for after the response.
                    running.end(
                        None, "exceeded" if out_of_time else "error" if code >= 500 else "ok"
                    )
            except Exception as error:
                # A response that has begun is broken off, so that it is not taken for a whole one.
                if sent or not is_out_of_time(running, error=error):
                    raise
                running.end(error)
                out_of_time = True
                caught = ((type(error), error, error.__traceback__),) if code else ()
        if not returned:
            yield b""
        if out_of_time:
            fallback = self.fallback or _unavailable
            with _closing(
                fallback(environ, lambda status, headers: start(status, headers, *caught))
            ) as body:
                yield from body


@contextmanager
def _closing(body: Iterable[bytes]) -> Iterator[Iterable[bytes]]:
    try:
        yield body
    finally:
        if close := getattr(body, "close", None):
            close()


def _route(environ: Environ) -> str | None:
    return getattr(getattr(environ.get("werkzeug.request"), "url_rule", None), "rule", None)


def _unavailable(environ: Environ, start_response: StartResponse) -> list[bytes]:
    start_response("503 Service Unavailable", OUT_OF_TIME_HEADERS)
    return [OUT_OF_TIME]

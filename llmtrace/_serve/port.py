"""The listening socket, which one worker holds and the others wait for."""

import errno
import ipaddress
import os
import selectors
import socket
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from llmtrace._safety import guarded, log
from llmtrace._serve.forking import no_fork

if TYPE_CHECKING:
    from llmtrace._serve.group import Group

MAX_CONNECTIONS = 32
_CLIENT_SECONDS = 10


class Port:
    def __init__(self, address: tuple[str, int], status_off_loopback: bool) -> None:
        self.address = address
        self.status_off_loopback = status_off_loopback
        self._listener: socket.socket | None = None
        self._clients: list[socket.socket] = []
        self._resolved: tuple[socket.AddressFamily, tuple[object, ...]] | None = None
        self._warned = False

    @guarded
    def take(self, group: "Group | None", quietly: bool = False) -> None:
        """Listen, unless someone else does."""
        if self._listener:
            return
        try:
            self._listen(group)
        except (OSError, UnicodeError) as error:
            if quietly or self._warned or (group and group.has_claim(self.address)):
                return
            self._warned = True
            if group is None or group.is_first_to("warn-of-the-port"):
                log.warning(
                    "cannot serve /metrics on %s:%d (%s); will keep trying. "
                    "Set LLMTRACE_LISTEN to another address, or to off",
                    *self.address,
                    getattr(error, "strerror", error),
                )

    def renew_claim(self, group: "Group | None") -> None:
        if group and self._listener:
            group.claim(self.address)

    def serve(self, seconds: float) -> None:
        """Accept clients for a while, or only wait if the port is not ours."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            try:
                if listener := self._listener:
                    if _has_client(listener, left):
                        self._welcome(listener.accept()[0], listener.getsockname()[0])
                    continue
            except (BlockingIOError, ConnectionError):
                continue
            except (OSError, ValueError):  # Out of descriptors, say.
                pass
            time.sleep(left)

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.close()

    def forget(self) -> None:
        """In a forked child: drop the parent's sockets, or the port would outlive its holder."""
        self.close()
        while self._clients:
            # Not close(), which waits for the files that the parent's thread made of the socket.
            with suppress(OSError):
                os.close(self._clients.pop().detach())

    def _listen(self, group: "Group | None") -> None:
        if self._resolved is None:
            # As bytes, an ASCII name does not load the IDNA tables.
            host, port = self.address
            name = host.encode() if host.isascii() else host
            found = socket.getaddrinfo(name or "0.0.0.0", port, type=socket.SOCK_STREAM)
            # Of a name's addresses, every worker must choose the same.
            self._resolved = min((family, address) for family, *_, address in found)
        family, address = self._resolved
        with no_fork():
            listener = socket.socket(family)
            try:
                if os.name == "posix":  # Elsewhere this option steals a port in use.
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind(address)
                if group and not group.may_take(self.address):
                    raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
                listener.listen()
                listener.setblocking(False)
            except OSError:
                listener.close()
                raise
            self._listener = listener
        self.renew_claim(group)

    def _welcome(self, client: socket.socket, own_host: str) -> None:
        client.settimeout(_CLIENT_SECONDS)
        self._clients = [*(known for known in self._clients if known.fileno() >= 0), client]
        if len(self._clients) > MAX_CONNECTIONS:
            # The oldest goes, so that idle clients cannot keep a scrape out.
            with suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        on_loopback = ipaddress.ip_address(own_host).is_loopback
        try:
            threading.Thread(
                target=self._answer, args=(client, on_loopback), name="llmtrace-http", daemon=True
            ).start()
        except RuntimeError:  # The interpreter is exiting, or out of threads.
            client.close()

    @guarded
    def _answer(self, client: socket.socket, on_loopback: bool) -> None:
        with client, suppress(OSError):
            with no_fork():
                from llmtrace._serve.web import Handler

            Handler(client, on_loopback, self.address[0], self.status_off_loopback)


def _has_client(listener: socket.socket, seconds: float) -> bool:
    """Unlike a blocking accept, this works whether gevent patches before or after the bind."""
    # select() takes no descriptor above 1023, and is all that Windows has.
    with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
        selector.register(listener, selectors.EVENT_READ)
        return bool(selector.select(seconds))

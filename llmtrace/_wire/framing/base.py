"""What every framing offers."""

from llmtrace._wire.limits import Unparsed
from llmtrace._wire.reply import Reply


class Framing:
    """Cuts a body into events for a `Reply`. This base is the body that cannot be read at all."""

    # Between events, holding nothing, so that a chunk with one whole event may go around it.
    idle = False

    def feed(self, reply: Reply, chunk: bytes) -> "Framing":
        """Take a chunk that is not empty, and return the framing for the next one."""
        raise Unparsed

    def close(self, reply: Reply) -> None:
        """The body is complete."""

"""Recognises model calls and reads their replies. Bytes in, events out, no I/O.

A reply passes through `compression`, a `framing` that cuts it into JSON events, and a dialect that
notes what each event says on a `Reply`. The result is the same wherever the bytes were split.
"""

from llmtrace._wire.dialects import recognise
from llmtrace._wire.reader import Reader, open_reader
from llmtrace._wire.reply import END, HEARTBEAT, OUTPUT
from llmtrace._wire.request import ModelRequest

__all__ = ["END", "HEARTBEAT", "OUTPUT", "ModelRequest", "Reader", "open_reader", "recognise"]

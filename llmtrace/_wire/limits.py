"""How much of a call llmtrace reads or keeps. docs/providers.md lists these for users."""

MIB = 1 << 20

# Past these, the reply is left unparsed.
MAX_EVENT = 64 * MIB  # one event, or one whole body
MAX_ERROR_BODY = 64 * 1024
MAX_INFLATED = 128 * MIB
MAX_INFLATED_EMBEDDINGS = 512 * MIB
MAX_DEPTH = 256  # objects within objects, where braces are all that delimits an event
MAX_REPAIRED = MIB  # JSON that only the standard library accepts

# Past these, the rest is dropped.
MAX_TEXT = 4 * MIB
MAX_NAME = 200
MAX_WORD = 64
MAX_CHOICES = 128


class Unparsed(Exception):
    """The bytes are not what the dialect sends, or they pass a limit."""

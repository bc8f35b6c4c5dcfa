"""Joins a continuation to the text before it, without the words that the model repeats."""

# A shorter match is more likely a coincidence, such as one letter, than a repetition.
SHORTEST_OVERLAP = 4
# A continuation that opens like the answer itself for this long has started again.
RESTART_LENGTH = 24


class Splice:
    """Holds a continuation back for as long as all of it could be a repetition."""

    def __init__(self, before: str) -> None:
        self._before = before
        self._held: str | None = ""
        self._found_at = 0
        self.restarted = False

    def feed(self, text: str) -> str:
        if self._held is None:
            return text
        self._held += text
        self._found_at = self._before.find(self._held.lstrip(), self._found_at)
        return self.flush() if self._found_at < 0 else ""

    def flush(self) -> str:
        held, before, self._held = self._held or "", self._before, None
        opening, ending = held.lstrip(), before.rstrip()
        overlap = _overlap(ending, opening)
        if overlap:
            held = opening[overlap:]
        elif len(ending) >= RESTART_LENGTH and opening.startswith(ending.lstrip()[:RESTART_LENGTH]):
            self.restarted = True
            return held
        return held.removeprefix(before[len(ending) :])


def _overlap(ending: str, opening: str) -> int:
    """The length of the longest run of whole words that ends one text and opens the other."""
    seed = opening[: min(SHORTEST_OVERLAP, len(ending.lstrip()))]
    start = ending.find(seed, max(0, len(ending) - len(opening))) if seed else -1
    while start >= 0:
        mid_word = (
            start > 0 and ending[start - 1 : start + 1].isascii() and ending[start - 1].isalnum()
        )
        if not mid_word and opening.startswith(ending[start:]):
            return len(ending) - start
        start = ending.find(seed, start + 1)
    return 0

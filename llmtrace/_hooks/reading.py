"""An exchange whose reply is a model's, and is read as it passes.

Between two chunks the SDK runs enough code to empty the processor's caches, which makes reading
chunk by chunk several times dearer than reading many at once. So a chunk that begins and ends like
the last output is only timed, and joins a backlog. Any other chunk, and any decision, has the
backlog read first. Each chunk counts at the time that it came, so no figure depends on this.
"""

from math import inf
from time import monotonic

from llmtrace._core.reasons import Reason, reason_for_status
from llmtrace._hooks.exchange import Exchange
from llmtrace._safety import report_internal_error
from llmtrace._wire import END, HEARTBEAT, OUTPUT, ModelRequest, Reader, open_reader

MAX_BACKLOG_CHUNKS = 128
# Other threads cannot read the backlog and take it all for output, so it spans little time.
MAX_BACKLOG_SECONDS = 1.0

# When a chunk was asked for, when it came, and its bytes.
Arrival = tuple[float, float, bytes]


class Reading(Exchange):
    model_request: ModelRequest
    reader: Reader | None = None
    # Whether heartbeats count as progress.
    heartbeats = False

    # None while no chunk may be put off.
    _backlog: list[Arrival] | None = None
    _read_by = 0.0
    _head = _tail = b""

    def open_reply(self, status: int, decoded: bool) -> None:
        if 300 <= status < 400:
            self.finish(at_end=True)
            return
        content_type = self.received.get(b"content-type", b"").decode("latin-1")
        encoding = "" if decoded else self.received.get(b"content-encoding", b"").decode("latin-1")
        self.reader = open_reader(self.model_request, status, content_type, encoding)
        if self.limits is not None and not self.reader.parsed:
            self.limits.keep_only_total()

    def see(self, chunk: bytes) -> None:
        now, backlog = monotonic(), self._backlog
        try:
            if backlog is not None and chunk.startswith(self._head) and chunk.endswith(self._tail):
                timeline = self.timeline
                backlog.append((timeline.asked, now, chunk))
                timeline.asked = 0.0
                if now > self._read_by or len(backlog) >= MAX_BACKLOG_CHUNKS:
                    self.catch_up()
                return
            if backlog:
                self.catch_up()
            self._read(chunk, now)
        except Exception:
            self._stop_reading()

    def catch_up(self) -> None:
        if not (backlog := self._backlog):
            return
        self._backlog, self._read_by = [], backlog[-1][1] + MAX_BACKLOG_SECONDS
        asked = self.timeline.asked
        try:
            self._replay(backlog)
        except Exception:
            self._stop_reading()
        self.timeline.asked = asked

    def _replay(self, backlog: list[Arrival]) -> None:
        asked, arrived, chunks = zip(*backlog, strict=True)
        if self.reader is not None and self.reader.skim(chunks):
            self.timeline.add_outputs(asked, arrived)
        elif half := len(chunks) // 2:
            self._replay(backlog[:half])
            self._replay(backlog[half:])
        else:
            self.timeline.asked = asked[0]
            self._read(chunks[0], arrived[0])

    def _read(self, chunk: bytes, now: float) -> None:
        timeline, limits, reader = self.timeline, self.limits, self.reader
        flags = 0 if reader is None else reader.feed(chunk)
        timeline.arrive(now, flags & OUTPUT)
        if timeline.first_chunk is None and flags != HEARTBEAT:
            timeline.first_chunk = now - timeline.start - timeline.consumer
        if reader is None:
            return
        if limits is not None and flags & OUTPUT:
            limits.excused = 0.0
        elif limits is not None and flags & HEARTBEAT and self.heartbeats:
            limits.excused, limits.first_token_by = timeline.wait, inf
        if (template := reader.template) is None:
            self._backlog = None
        else:
            self._backlog, self._read_by = [], now + MAX_BACKLOG_SECONDS
            self._head, self._tail = template.head, template.tail
        if not flags & END:
            return
        if not reader.parsed:
            if limits is not None:
                limits.keep_only_total()
        elif reader.ended or reader.error_event:
            self.finish(at_end=False)
        elif reader.finished:
            timeline.finish(now)

    def _stop_reading(self) -> None:
        report_internal_error("reader")
        self.reader = self._backlog = None
        if self.limits is not None:
            self.limits.keep_only_total()

    def time_left(self, now: float) -> float:
        if self._backlog:
            # The backlog may hold no output after all.
            if (left := super().time_left(now) - MAX_BACKLOG_SECONDS) > 0:
                return left
            self.catch_up()
        return super().time_left(now)

    def worth_holding(self) -> bool:
        if not self.withheld:
            return False
        timeline, reader = self.timeline, self.reader
        if timeline.first_token is not None or timeline.finished or self.outcome is not None:
            return False
        if self.streamed and self.limits is not None and self.limits.excused:
            return False
        return (self.status or 0) >= 400 or (reader is not None and reader.parsed)

    def verdict(self, at_end: bool) -> Reason:
        reader, status = self.reader, self.status or 0
        if reader is not None and at_end:
            reader.close()
        if reader is not None and reader.error:
            return reader.error
        if status >= 400 or (reader is not None and reader.finished):
            return reason_for_status(status)
        if reader is not None and reader.parsed:
            return "truncated" if at_end else "abandoned"
        if at_end:
            return "ok"
        # The HTTP client gives up on a body that it cannot decompress either.
        return "other" if b"content-encoding" in self.received else "abandoned"

    def partial(self) -> str:
        return self.reader.text() if self.reader is not None else ""

"""One timer thread for the whole process, and helpers for work that could hold it up."""

import heapq
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from math import inf
from typing import Any

from llmtrace._safety import after_fork, report_internal_error

Job = Callable[[], object]
# [when, tie-break, job]; the job is None once it is cancelled or has run.
Timer = list[Any]

MAX_HELPERS = 256
# How long queued work may stand still before more helpers start.
PATIENCE = 0.01
# How long an idle helper stays. In a burst, starting one for each job would cost more than the job.
LINGER = 0.002


def _run(job: Job) -> None:
    try:
        job()
    except Exception:
        report_internal_error("timer")


class _Timers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # Re-entrant, because the garbage collector can close a stream at any point.
        self._lock = threading.RLock()
        self._heap: list[Timer] = []
        self._order = count()
        self._tidy_at = 64
        self._wakes_at = inf
        self._inbox: queue.SimpleQueue[Job | None] | None = None

    def call_at(self, when: float, job: Job) -> Timer:
        """Run `job`, which must be quick, on the timer thread."""
        timer = [when, next(self._order), job]
        with self._lock:
            heapq.heappush(self._heap, timer)
            if len(self._heap) > self._tidy_at:
                self._heap = [entry for entry in self._heap if entry[2] is not None]
                heapq.heapify(self._heap)
                self._tidy_at = 64 + 2 * len(self._heap)
            if when < self._wakes_at:
                self._wakes_at = when
                self.hand_over(None)
        return timer

    def hand_over(self, job: Job | None) -> None:
        """Wake the thread, and have it pass `job` to a helper.

        Safe in a finalizer, where the interrupted code may hold a lock that the job needs.
        """
        if self._inbox is None:
            with self._lock:
                # Not made at import: gevent may have replaced threads and queues since then.
                if self._inbox is None:
                    inbox = self._inbox = queue.SimpleQueue()
                    _start_thread("llmtrace-timer", lambda: self._serve(inbox))
        self._inbox.put(job)

    def _serve(self, inbox: "queue.SimpleQueue[Job | None]") -> None:
        while True:
            wait = self._run_due()
            with suppress(queue.Empty):
                if job := inbox.get(timeout=wait):
                    in_background(job)
                    del job

    def _run_due(self) -> float | None:
        """Run the jobs that are due, and return the time until the next."""
        while True:
            with self._lock:
                self._wakes_at = self._heap[0][0] if self._heap else inf
                wait = self._wakes_at - time.monotonic()
                if wait > 0:
                    return min(wait, 3600)
                timer = heapq.heappop(self._heap)
            job, timer[2] = timer[2], None
            if job is not None:
                _run(job)


class _Helpers:
    """Runs jobs that may block. One thread serves them all, until one of them does block."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._jobs: deque[Job] = deque()
        self._threads = 0
        self._taken = 0
        self._watching = False

    def submit(self, job: Job) -> None:
        with self._lock:
            self._jobs.append(job)
            if not self._threads:
                self._add_threads(1)
            elif not self._watching:
                self._watch()

    def _watch(self) -> None:
        self._watching = True
        self._taken = 0
        call_at(time.monotonic() + PATIENCE, self._check)

    def _check(self) -> None:
        with self._lock:
            self._watching = False
            if self._jobs:
                # Threads that each got through several jobs are busy, not blocked.
                if self._taken <= 8 * self._threads:
                    wanted = min(len(self._jobs), 4 * self._threads, MAX_HELPERS - self._threads)
                    self._add_threads(wanted)
                self._watch()

    def _add_threads(self, number: int) -> None:
        self._threads += number
        for _ in range(number):
            _start_thread("llmtrace-helper", self._serve)

    def _serve(self) -> None:
        while True:
            if not self._jobs:
                time.sleep(LINGER)
            with self._lock:
                if not self._jobs:
                    self._threads -= 1
                    return
                self._taken += 1
                job = self._jobs.popleft()
            _run(job)


def _start_thread(name: str, target: Job) -> None:
    # A thread cannot start while the interpreter shuts down, and by then none is needed.
    with suppress(RuntimeError):
        threading.Thread(target=target, name=name, daemon=True).start()


def cancel(timer: Timer | None) -> None:
    if timer is not None:
        timer[2] = None


_timers, _helpers = _Timers(), _Helpers()
after_fork(_timers.reset)
after_fork(_helpers.reset)
call_at = _timers.call_at
call_from_finalizer = _timers.hand_over
in_background = _helpers.submit

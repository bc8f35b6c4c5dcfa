"""A cap on calls at once, first come first served. The caller supplies the waiting and locking."""

from collections import OrderedDict
from collections.abc import Callable

Wake = Callable[[], None]


class Gate:
    def __init__(self) -> None:
        self._inside = 0
        self._queue: OrderedDict[Wake, int] = OrderedDict()

    def enter(self, slots: int, wake: Wake) -> bool:
        """Take a slot, or join the queue and return False."""
        if self._inside < slots:
            self._inside += 1
            return True
        self._queue[wake] = slots
        return False

    def stop_waiting(self, wake: Wake) -> bool:
        """Leave the queue. True if a slot had been handed over by then."""
        return self._queue.pop(wake, None) is None

    def leave(self) -> Wake | None:
        """Give a slot back. If a waiter gets it, the caller must wake that waiter."""
        self._inside -= 1
        if self._queue and self._inside < next(iter(self._queue.values())):
            self._inside += 1
            return self._queue.popitem(last=False)[0]
        return None

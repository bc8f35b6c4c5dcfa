"""How late an event loop runs, which tells whether the machine shaped a result."""

import asyncio
import time
from math import ceil

TICK = 0.05


def percentile(values, percent):
    """By nearest rank."""
    return sorted(values)[ceil(len(values) * percent / 100) - 1]


class LagMeter:
    """Measures the running loop from now on."""

    def __init__(self):
        self._lags = []
        self._started, self._cpu = time.monotonic(), time.process_time()
        self._tick(self._started)

    def _tick(self, due):
        now = time.monotonic()
        self._lags.append(now - due)
        asyncio.get_running_loop().call_later(TICK, self._tick, now + TICK)

    def figures(self):
        cores = (time.process_time() - self._cpu) / (time.monotonic() - self._started)
        return {"lag": percentile(self._lags, 99), "cores": cores}

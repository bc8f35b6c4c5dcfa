"""One contender's process: it runs a batch of calls whenever it is asked to."""

import asyncio
import inspect
import logging
import multiprocessing
import os
import sys
import time
from contextlib import closing, suppress
from multiprocessing.connection import Connection

from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from tests.benchmarks.overhead import contenders
from tests.benchmarks.overhead.workloads import MARKER, WORKLOADS
from tests.benchmarks.spans import count_spans, flush_spans


class Runner:
    def __init__(self, contender, workload, provider_url):
        self.calls = 0
        # One peer overfills its embeddings spans, and would warn of it in every call.
        logging.getLogger("opentelemetry.attributes").setLevel(logging.ERROR)
        self._exporter = count_spans()
        self._reader = InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([self._reader]))
        contenders.turn_on(contender, workload.library)
        self._call = workload.build(f"{provider_url}/{workload.reply}")
        self._loop = asyncio.Runner() if inspect.iscoroutinefunction(self._call) else None
        if contender == "enforcing":
            wrap = contenders.enforced_async if self._loop else contenders.enforced
            self._call = wrap(self._call)

    def run(self, calls):
        """The CPU time of all threads, in microseconds for each call."""
        began = time.process_time()
        if self._loop:
            self._loop.get_loop().run_until_complete(self._run_async(calls))
        else:
            for _ in range(calls):
                self._call()
        flush_spans()
        self.calls += calls
        return (time.process_time() - began) / calls * 1e6

    async def _run_async(self, calls):
        for _ in range(calls):
            await self._call()

    def close(self):
        if self._loop:
            self._loop.close()

    def evidence(self):
        spans = self._exporter.latest
        return {
            "calls": self.calls,
            "spans": self._exporter.count,
            "failed": any(not span.status.is_ok for span in spans),
            "content": any(MARKER in span.to_json() for span in spans),
            "metrics": self._reader.get_metrics_data() is not None,
        }


def serve(driver, contender, workload, provider_url):
    """Answer a number with the cost of that many calls, and None with the evidence."""
    runner = Runner(contender, workload, provider_url)
    runner.run(workload.batch * workload.warm_up)
    # Cores differ in speed from moment to moment, so all contenders take their turns on one.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    driver.send("ready")
    with closing(runner), suppress(EOFError):
        while calls := driver.recv():
            if calls > 1:
                runner.run(1)  # The others have emptied the caches, which a short call would feel.
            driver.send(runner.run(calls))
        driver.send(runner.evidence())
        driver.poll(None)  # /metrics is yet to be read.


def serve_as_last_worker(driver, contender, workload, provider_url):
    """As in a pre-forking server. The others make one call each, and the first keeps the port."""
    fork = multiprocessing.get_context("fork")
    started, finished = fork.Semaphore(0), fork.Event()

    def stand_by():
        driver.close()
        try:
            Runner(contender, workload, provider_url).run(1)
        finally:
            started.release()
        finished.wait()

    try:
        for _ in range(workload.other_workers):
            fork.Process(target=stand_by).start()
        for _ in range(workload.other_workers):
            started.acquire()
        measured = fork.Process(target=serve, args=(driver, contender, workload, provider_url))
        measured.start()
        measured.join()
    finally:
        finished.set()


if __name__ == "__main__":
    descriptor, contender, name, url = sys.argv[1:]
    workload = WORKLOADS[name]
    start = serve_as_last_worker if workload.other_workers else serve
    start(Connection(int(descriptor)), contender, workload, url)

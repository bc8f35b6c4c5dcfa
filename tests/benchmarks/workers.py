"""What sharing figures between workers costs. Run: python -m tests.benchmarks.workers"""

import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

from tests.serving import open_lab, try_get
from tests.support import eventually

PROBES = """
import time, timeit

def ours():
    from llmtrace._sinks import catalog
    counter, histogram = catalog.TOKENS.labels("p", "m", "input"), catalog.STAGE.labels("s", "k")
    return [
        round(min(timeit.repeat(step, timer=time.thread_time, number=10**5, repeat=7)) * 1e4)
        for step in (counter.inc, lambda: histogram.observe(0.3, 1, 1.0))
    ]

def background_percent(work, seconds=10):
    others = lambda: time.process_time() - time.thread_time()
    before, deadline = others(), time.monotonic() + seconds
    while time.monotonic() < deadline:
        work()
    return round((others() - before) / seconds * 100, 2)
"""
START = """
import time, llmtrace
llmtrace.instrument()
began = time.process_time()
llmtrace._serve.start(("127.0.0.1", {port}), False)
print((time.process_time() - began) * 1000)
"""


def takeover_seconds(lab):
    holder = lab.puppet("import time")
    holder.do("os.fork() or time.sleep(60)")
    lab.scrape()
    holder.kill()
    holder.wait()
    began = time.monotonic()
    eventually(lambda: try_get(lab.port))
    seconds = time.monotonic() - began
    os.killpg(holder.pid, signal.SIGKILL)
    return seconds


def main():
    with tempfile.TemporaryDirectory() as directory, open_lab(Path(directory)) as lab:
        starts = [float(lab.run("-c", START.format(port=lab.port)).stdout) for _ in range(5)]
        print(f"start: {statistics.median(starts):.1f} ms of CPU")
        print(f"takeover: {max(takeover_seconds(lab) for _ in range(10)):.2f} s at worst")

        worker = lab.puppet(PROBES)
        print("counter, histogram:", worker.do("ours()"), "ns")
        print("busy:", worker.do("background_percent(call)"), "% of a core")
        time.sleep(2)
        print("idle:", worker.do("background_percent(lambda: time.sleep(10))"), "% of a core")

        for _ in range(3):
            worker.do("os.fork() or (call(60), time.sleep(600))")
        time.sleep(10)
        lab.scrape()
        before = float(worker.do("time.process_time()"))
        for _ in range(20):
            lab.scrape()
        spent = float(worker.do("time.process_time()")) - before
        print(f"scrape of four workers: {spent / 20 * 1000:.1f} ms of CPU")


if __name__ == "__main__":
    main()

"""Make mixed calls with faults and cancellations, and check that nothing keeps growing."""

import argparse
import asyncio
import ctypes
import gc
import importlib
import logging
import os
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import median

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor

from tests.benchmarks.harness import (
    environment,
    markdown,
    positive,
    provider_process,
    replace_environment,
    scrape,
    total,
)
from tests.benchmarks.soak_calls import Traffic, deck, respond
from tests.benchmarks.spans import count_spans, flush_spans
from tests.support import free_port

WARM_UP_SHARE = 0.4
# Room for pools and caches. Over 100,000 calls, one object leaked by one call in 20 is too much.
ALLOWED_GROWTH = {
    "RSS, MB": 4,
    "gc objects": 1_500,
    "memory blocks": 5_000,
    "threads": 1,
    "sockets": 4,
    "series": 20,
}
MUST_BE_ZERO = ("in flight", "open spans", "internal errors")
SETTLE_SECONDS = 5
M_MMAP_THRESHOLD = -3


class OpenSpans(SpanProcessor):
    def __init__(self):
        self.ids = set()

    def on_start(self, span, parent_context=None):
        self.ids.add(span.context.span_id)

    def on_end(self, span):
        self.ids.remove(span.context.span_id)


class LoggedErrors(logging.Handler):
    """Faults make llmtrace warn, as it should. An error is a defect, whoever logs it."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.seen = set()

    def emit(self, record):
        self.seen.add(f"{record.name} logged: {record.getMessage():.2000}")

    def unraisable(self, event):
        self.seen.add(f"a finalizer raised {event.exc_value!r:.200}")


def count_sockets():
    found = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found += os.readlink(descriptor).startswith("socket:")
    return found


async def take_sample(port, open_spans):
    # Streams that were never read end when they are collected, and partly on other threads.
    deadline = time.monotonic() + SETTLE_SECONDS
    while True:
        gc.collect()
        await asyncio.sleep(0.1)
        if not open_spans.ids or time.monotonic() > deadline:
            break
    flush_spans()
    gc.collect()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    sample = {
        "RSS, MB": round(resident_pages * os.sysconf("SC_PAGE_SIZE") / 1e6, 1),
        "gc objects": len(gc.get_objects()),
        "memory blocks": sys.getallocatedblocks(),
        "threads": threading.active_count(),
        "sockets": count_sockets(),
    }
    scraped = scrape(port)
    return sample | {
        "series": len(scraped),
        "in flight": round(total(scraped, "in_flight")),
        "open spans": len(open_spans.ids),
        "internal errors": round(total(scraped, "internal_errors_total")),
    }


def faults_in(samples):
    """What grew between the first and the last third of the samples after warm-up."""
    steady = samples[int(len(samples) * WARM_UP_SHARE) :]
    third = max(1, len(steady) // 3)
    for name, allowed in ALLOWED_GROWTH.items():
        values = [sample[name] for sample in steady]
        growth = median(values[-third:]) - median(values[:third])
        if growth > allowed:
            yield f"{name} grew by {growth:,.0f}, and {allowed:,} is allowed"
    for name in MUST_BE_ZERO:
        if most := max(sample[name] for sample in samples):
            yield f"{name} reached {most} between calls"


async def soak(traffic, calls, intervals, port, open_spans):
    upcoming, samples, made, began = deck(), [], 0, time.monotonic()
    for interval in range(1, intervals + 1):
        due = calls * interval // intervals
        await traffic.run(list(islice(upcoming, due - made)))
        made = due
        progress = {"calls": made, "seconds": round(time.monotonic() - began)}
        samples.append(progress | await take_sample(port, open_spans))
        print(markdown(samples) if interval == 1 else markdown(samples).split("\n")[-1], flush=True)
    return samples


def outcomes(port):
    counts = Counter()
    for sample in scrape(port):
        if sample.name == "llmtrace_calls_total":
            counts[sample.labels["outcome"]] += round(sample.value)
    return ", ".join(f"{outcome} {number:,}" for outcome, number in counts.most_common())


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.soak", description=__doc__)
    parser.add_argument("--calls", type=positive, default=100_000, help="default: 100000")
    parser.add_argument("--samples", type=positive, default=20, help="default: 20")
    options = parser.parse_args()
    # Left to itself, glibc keeps a scrape's megabytes in one thread's arena after another.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 * 1024)
    port = free_port()
    replace_environment(environment(port))
    with provider_process(respond) as url:
        errors, open_spans, exporter = LoggedErrors(), OpenSpans(), count_spans()
        logging.getLogger().addHandler(errors)
        sys.unraisablehook = errors.unraisable
        trace.get_tracer_provider().add_span_processor(open_spans)
        importlib.import_module("llmtrace.auto")
        traffic = Traffic(url)
        samples = asyncio.run(soak(traffic, options.calls, options.samples, port, open_spans))
    print(f"\n{exporter.count:,} spans. Model calls: {outcomes(port)}.")
    print(f"{traffic.stranded} unused connections that httpcore had lost were closed.\n")
    faults = [*faults_in(samples), *sorted(errors.seen), *sorted(traffic.surprises)]
    print("\n".join(f"FAULT: {fault}" for fault in faults) or "Flat after warm-up.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()

"""Starts a set of processes, lets them take turns, and checks what each of them recorded."""

import multiprocessing
import random
import subprocess
import sys
from contextlib import ExitStack
from typing import NamedTuple

from tests.benchmarks.harness import ROOT, environment, scrape, total
from tests.benchmarks.overhead.contenders import CONTENT_OFF, OURS, applies
from tests.benchmarks.overhead.workloads import WORKLOADS
from tests.support import free_port

# Whether glibc hands freed megabytes back, and faults them in again, is luck with heap layout.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}

_chance = random.Random(0)


class Turns(NamedTuple):
    """One process's batches beside the bare one's, in microseconds for each call."""

    own: list[float]
    bare: list[float]
    spans_per_call: float
    remarks: list[str]


class _Process:
    def __init__(self, contender, name, provider_url):
        self.label = f"{contender} on {name}"
        self.port = free_port()
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            arguments = [str(theirs.fileno()), contender, name, provider_url]
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.benchmarks.overhead.runner", *arguments],
                cwd=ROOT,
                env=environment(self.port) | CONTENT_OFF | STEADY_HEAP,
                pass_fds=[theirs.fileno()],
            )

    def answer(self):
        try:
            return self._pipe.recv()
        except EOFError:
            raise SystemExit(f"{self.label} failed; its error is above") from None

    def ask(self, calls):
        self._pipe.send(calls)
        return self.answer()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pipe.close()
        self._process.wait()


def measure_set(name, contenders, rounds, provider_url):
    """Each contender's Turns, from fresh processes. A peer that made no spans is left out."""
    workload = WORKLOADS[name]
    entered = ["bare", *(each for each in contenders if applies(each, workload.library))]
    with ExitStack() as stack:
        processes = {
            each: stack.enter_context(_Process(each, name, provider_url))
            for each in _shuffled(entered)
        }
        for process in processes.values():
            process.answer()
        costs = {each: [] for each in entered}
        for _ in range(rounds):
            for each in _shuffled(entered):
                costs[each].append(processes[each].ask(workload.batch))
        results = {}
        for each in entered[1:]:
            evidence = processes[each].ask(None)
            spans = evidence["spans"] / evidence["calls"]
            remarks = []
            if each in OURS:
                _check_llmtrace(processes[each], workload, evidence, each == "enforcing")
            elif each != "control":
                if spans < max(1, workload.model_calls):
                    continue
                remarks = _remarks_on_peer(evidence)
            results[each] = Turns(costs[each], costs["bare"], spans, remarks)
    return results


def _shuffled(names):
    return _chance.sample(names, len(names))


def _remarks_on_peer(evidence):
    remarks = {
        "spans marked as errors": evidence["failed"],
        "content in its spans": evidence["content"],
        "no metrics": not evidence["metrics"],
    }
    return [remark for remark, holds in remarks.items() if holds]


def _check_llmtrace(process, workload, evidence, enforcing):
    """A figure counts only if llmtrace did all of its work."""
    samples = scrape(process.port)
    expected = (evidence["calls"] + workload.other_workers) * workload.model_calls
    counted = total(samples, "calls_total", outcome="ok", enforced=str(enforcing).lower())
    least_spans = evidence["calls"] * max(1, workload.model_calls)
    faults = {
        f"{evidence['spans']} spans, not {least_spans}": evidence["spans"] < least_spans,
        f"{counted:.0f} good calls in /metrics, not {expected}": counted != expected,
        "tokens were not counted": total(samples, "tokens_total") < expected,
        "spans marked as errors": evidence["failed"],
        "content in its spans": evidence["content"],
        "internal errors": total(samples, "internal_errors_total") > 0,
    }
    if found := [fault for fault, holds in faults.items() if holds]:
        raise SystemExit(f"{process.label}: {'; '.join(found)}")

"""Seeded properties of the state machines, on a fake clock."""

import random
from collections import deque
from typing import get_args

import pytest

from llmtrace import Reason
from llmtrace._core.breaker import Breaker, BreakerRules, verdict_for
from llmtrace._core.fit import RecentTimes
from llmtrace._core.gate import Gate
from llmtrace._core.ledger import Ledger
from llmtrace._core.policy import PRESETS, TOOL_RULES
from llmtrace._core.retry import RetryAllowance, wait_before_retry
from llmtrace._core.timeline import Timeline

RULES = BreakerRules()
SEEDS = pytest.mark.parametrize("seed", range(10))


def feed(breaker, verdicts, now=0.0, rules=RULES):
    for verdict in verdicts:
        breaker.settle(breaker.admit(now, rules), verdict, now, rules)
    return breaker.state


@pytest.mark.parametrize(
    ("verdicts", "state"),
    [
        (["failed"] * 9, "closed"),
        (["good"] * 5 + ["failed"] * 5, "open"),
        (["good"] * 50 + ["failed"] * 9, "closed"),
        (["good"] * 50 + ["failed"] * 10, "open"),
        (["good"] * 5 + ["slow"] * 15, "closed"),
        (["good"] * 2 + ["slow"] * 8, "open"),
        (["ignored"] * 50 + ["failed"], "closed"),
    ],
)
def test_the_ratio_rule(verdicts, state):
    assert feed(Breaker(), verdicts) == state


@pytest.mark.parametrize(("gap", "state"), [(1.1, "open"), (1.2, "closed")])
def test_the_count_rule(gap, state):
    breaker = Breaker()
    for number in range(10):
        feed(breaker, ["good", "good", "failed"], number * gap, TOOL_RULES)
    assert breaker.state == state


def test_what_a_breaker_leaves_out():
    ignored = {reason for reason in get_args(Reason) if verdict_for(reason) == "ignored"}
    assert ignored == {
        "client_error",
        "rate_limited",
        "budget",
        "pool_timeout",
        "content_filter",
        "abandoned",
        "cancelled",
        "breaker_open",
    }


@SEEDS
def test_a_breaker_keeps_its_promises_whatever_the_order_of_results(seed):
    chance, breaker = random.Random(seed), Breaker()
    now, opened, out, probes, states = 0.0, 0.0, [], [], set()
    for step in range(4000):
        now += chance.expovariate(1)
        before = breaker.state
        if out and chance.random() < 0.5:
            ticket, epoch = out.pop(chance.randrange(len(out)))
            weights = (1, 1, 8, 1) if step // 300 % 2 else (8, 1, 1, 1)
            (verdict,) = chance.choices(["good", "slow", "failed", "ignored"], weights)
            breaker.settle(ticket, verdict, now, RULES)
            if epoch is not probes:
                assert breaker.state == before
            elif before == "half_open":
                probes.remove("out")
                probes += [verdict] * (verdict != "ignored")
                good, bad = probes.count("good"), probes.count("slow") + probes.count("failed")
                assert breaker.state == ("closed" if good == 3 else "open" if bad == 3 else before)
            if breaker.state != before:
                opened, probes = now, []
        else:
            ticket = breaker.admit(now, RULES)
            probes = [] if breaker.state != before else probes
            waiting = before == "open" and now < opened + 30
            assert (ticket is None) == (
                waiting or (breaker.state == "half_open" and len(probes) == 5)
            )
            if ticket is not None:
                out.append((ticket, probes))
                probes += ["out"] * (breaker.state == "half_open")
        states.add(breaker.state)
    assert states == {"closed", "open", "half_open"}


@SEEDS
def test_the_retry_decision(seed):
    chance = random.Random(seed)
    retried = {
        "connect_error",
        "connect_timeout",
        "first_token_timeout",
        "idle_timeout",
        "rate_limited",
        "server_error",
        "disconnected",
        "truncated",
    }
    for _ in range(2000):
        rules, reason = chance.choice(list(PRESETS.values())).rules, chance.choice(get_args(Reason))
        attempt, asked = chance.randint(1, 5), chance.choice([None, chance.uniform(0, 10)])
        status = chance.choice([400, 408, 409]) if reason == "client_error" else None
        wait = wait_before_retry(
            rules,
            attempt,
            reason,
            streamed=chance.random() < 0.5,
            status=status,
            retry_after=asked,
            jitter=chance.random(),
        )
        allowed = attempt < rules.max_attempts and (asked or 0) <= rules.max_wait
        assert (wait is not None) == (allowed and (reason in retried or status == 408))
        if wait is not None:
            assert (
                (asked or 0)
                <= wait
                <= min(rules.max_wait, max(asked or 0, 0.5 * 2 ** (attempt - 1)))
            )


@SEEDS
def test_retries_stay_within_a_fifth_of_recent_calls(seed):
    chance, allowance = random.Random(seed), RetryAllowance()
    now, calls, retries, granted = 0.0, deque(), deque(), 0
    rate = chance.choice([0.5, 5, 100])
    for _ in range(3000):
        now += chance.expovariate(rate)
        allowance.count_call(now)
        calls.append(now)
        for times in (calls, retries):
            while times and times[0] <= now - 10:
                times.popleft()
        if allowance.take(now):
            retries.append(now)
            granted += 1
            assert len(retries) <= max(10, len(calls) / 5)
        else:
            assert len(retries) >= 10
    assert granted >= 0.17 * 3000


def test_a_call_fits_unless_the_p10_of_twenty_recent_samples_says_no():
    recent = RecentTimes()
    assert not recent.fits(0, 0)
    for seconds in range(1, 21):
        assert recent.fits(0, 0.1)
        recent.add(0, seconds)
    assert [recent.fits(0, left) for left in (1.9, 2)] == [False, True]
    assert recent.fits(301, 0.1)


@SEEDS
def test_a_ledger_charges_overlapping_steps_once(seed):
    chance, ledger, running = random.Random(seed), Ledger(0), []
    model = busy = 0
    for now in range(500):
        if running and chance.random() < 0.55:
            ledger.hold(*running.pop(chance.randrange(len(running))), -1, now)
        else:
            running.append((chance.choice(["model", "tool", "stage"]), str(chance.randrange(99))))
            ledger.hold(*running[-1], 1, now)
        model += any(kind == "model" for kind, _ in running)
        busy += bool(running)
    assert (ledger.share_used("model", 500), ledger.unaccounted(500)) == (model, 500 - busy)


@SEEDS
def test_a_gate_admits_in_order_and_loses_no_slot(seed):
    chance, gate, inside, queue = random.Random(seed), Gate(), 0, []
    for caller in range(1000):
        move = chance.random()
        if move < 0.5:
            entered = gate.enter(4, caller)
            assert entered == (inside < 4)
            inside += entered
            queue += [caller] * (not entered)
        elif move < 0.6 and queue:
            assert not gate.stop_waiting(queue.pop(chance.randrange(len(queue))))
        elif inside:
            inside -= not queue
            assert gate.leave() == (queue.pop(0) if queue else None)


@SEEDS
def test_waits_leave_out_the_consumers_time_and_keep_alives_end_none(seed):
    chance, timeline, now = random.Random(seed), Timeline(1), 1
    waits, consumer = [0], 0
    for _ in range(50):
        wait, output = chance.randrange(9), chance.random() < 0.4
        now += wait
        timeline.arrive(now, output)
        waits[-1] += wait
        waits += [0] * output
        pause = chance.randrange(9)
        now, consumer = now + pause, consumer + pause
        timeline.asked = now
    timeline.finish(now)
    assert (timeline.first_token, timeline.idle) == (waits[0], max(waits[1:]))
    assert timeline.consumer_time(now) == consumer

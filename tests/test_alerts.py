"""The committed rules under promtool: each alert on both sides of its thresholds."""

import re
import subprocess
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from mixin import rules
from tests.support import program

ROOT = Path(__file__).parent.parent
RULES = ROOT / "alerts/rules.yml"
ALERTS = [r for r in yaml.safe_load(RULES.read_text())["groups"][0]["rules"] if "alert" in r]
MODEL = {"provider": "openai", "model": "gpt-5"}


def series(metric, values, **labels):
    """One value a minute from minute 0. None is no sample."""
    labels = {"job": "app", "instance": "a", **labels}
    matchers = ",".join(f'{name}="{value}"' for name, value in labels.items())
    text = " ".join("_" if value is None else str(value) for value in values)
    return {"series": f"llmtrace_{metric}{{{matchers}}}", "values": text}


def counter(metric, each_minute, **labels):
    """Like llmtrace's own counters, it does not exist until its first increment."""
    return series(metric, [total or None for total in accumulate([0, *each_minute])], **labels)


def calls(outcome, each_minute, retried="false", **labels):
    return counter("calls_total", each_minute, outcome=outcome, retried=retried, **MODEL, **labels)


def budgets(outcome, each_minute):
    return counter("budgets_total", each_minute, budget="request", outcome=outcome)


def tools(outcome, each_minute):
    return counter("tool_calls_total", each_minute, tool="search", outcome=outcome)


def mix(kind, outcome, per_mille, minutes, **labels):
    """A thousand events a minute, of which `per_mille` end in `outcome`."""
    return [
        kind(outcome, [per_mille] * minutes, **labels),
        kind("ok", [1000 - per_mille] * minutes, **labels),
    ]


def burst(kind, outcome, size, minutes, **labels):
    """A quiet service whose only events are `size` at once, in its second minute."""
    return [kind(outcome, [0, size] + [0] * minutes, **labels)]


def retries(each_minute):
    return counter("retries_total", each_minute, reason="server_error", by="sdk", **MODEL)


def warnings(each_minute, budget="request"):
    return counter("budget_warnings_total", each_minute, budget=budget)


def first_tokens(usual=2.0, now=9.0, history=130, per_minute=10):
    """Streams take up to 0.1 s less than `usual` until minute 130, then likewise `now`."""
    bounds = [usual] * history + [now] * 40
    silence = [0] * (131 - history)
    edges = sorted({*bounds, *(round(bound - 0.1, 1) for bound in bounds)})
    return [
        series(
            "first_token_seconds_bucket",
            accumulate([*silence, *(per_minute * (bound <= float(le)) for bound in bounds)]),
            le=le,
            size="small",
            **MODEL,
        )
        for le in [*edges, "+Inf"]
    ]


def pool_waits(long, short, policy="agent"):
    return [
        counter("pool_wait_seconds_bucket", counts, le=le, policy=policy, **MODEL)
        for le, counts in (("1.0", [short] * 20), ("+Inf", [short + long] * 20))
    ]


def breaker(states, trips=None, enforced="true", **labels):
    """By default it trips again in each minute in which it is open."""
    labels |= {"breaker": "agent/api.openai.com:443/gpt-5", "enforced": enforced}
    trips = trips or [int(state == 2) for state in states]
    return [
        series("breaker_state", [0, *states], **labels),
        counter("breaker_transitions_total", trips, to="open", **labels),
    ]


def overloaded(minutes, enforced="true", traffic=1):
    values = [0] * (31 - minutes) + [1] * minutes
    gauge = series("limit_overloaded", values, phase="first_token", enforced=enforced, **MODEL)
    return [gauge, calls("ok", [traffic] * 30)]


class Pair(NamedTuple):
    """At `minute`, the alert fires on `over`, and not on `under`."""

    alert: str
    minute: int
    over: list
    under: list
    window: str = ""


def burn_pairs(alert, kind, outcome):
    for window, per_mille, minute in (("1h", 144, 10), ("6h", 60, 20), ("24h", 30, 70)):
        over, under = (mix(kind, outcome, per_mille + d, minute) for d in (1, -1))
        yield f"{window} share", Pair(alert, minute, over, under, window)
    over, under = (burst(kind, outcome, size, 5) for size in (5, 4))
    yield "first burst", Pair(alert, 5, over, under, "1h")
    lasting, ended = ([kind(outcome, [500] * n), kind("ok", [500] * 30)] for n in (30, 25))
    yield "short window", Pair(alert, 30, lasting, ended, "1h")
    late = ([kind(outcome, [0] * (70 - n) + [100] * n), kind("ok", [10] * 70)] for n in (4, 3))
    yield "long window", Pair(alert, 70, *late, "1h")


def share_pairs(alert, kind, outcome, per_mille, at_least, **labels):
    over, under = (mix(kind, outcome, per_mille + d, 10, **labels) for d in (1, -1))
    yield "share", Pair(alert, 10, over, under)
    over, under = (burst(kind, outcome, size, 8, **labels) for size in (at_least, at_least - 1))
    yield "first burst", Pair(alert, 8, over, under)


def other_pairs():
    def pair(alert, minute, build, over, under):
        return Pair(alert, minute, build(over), build(under))

    def storm(per_mille):
        return [retries([per_mille] * 10), calls("ok", [1000] * 10)]

    def small_storm(size):
        return [retries([0, size] + [0] * 8), *burst(calls, "ok", 10, 8)]

    yield "share", pair("RetryStorm", 10, storm, 151, 149)
    yield "first burst", pair("RetryStorm", 8, small_storm, 20, 19)

    for name, over, under in (
        ("factor", {"now": 4.1}, {"now": 3.9}),
        ("floor", {"usual": 0.2, "now": 1.1}, {"usual": 0.2, "now": 1.0}),
        ("sample", {"per_minute": 1.4}, {"per_minute": 1.3}),
        ("history", {"history": 96}, {"history": 94}),
    ):
        yield name, Pair("FirstTokenSlow", 170, first_tokens(**over), first_tokens(**under))

    def warned(per_mille):
        return [warnings([per_mille] * 15), budgets("ok", [1000] * 15)]

    def warned_calls(per_mille):
        return [warnings([per_mille] * 15, "call"), calls("ok", [1000] * 15)]

    def warned_before(per_mille):
        return [warnings([150] * 100 + [per_mille] * 45), budgets("ok", [1000] * 145)]

    def few_warned(size):
        return [warnings([0, size] + [0] * 15), *burst(budgets, "ok", size, 15)]

    alert = "BudgetWarningsRising"
    yield "share", pair(alert, 15, warned, 101, 99)
    yield "outside a budget", pair(alert, 15, warned_calls, 101, 99)
    yield "against the usual", pair(alert, 145, warned_before, 301, 299)
    yield "first burst", pair(alert, 15, few_warned, 5, 4)

    alert = "AdaptiveLimitAtCeiling"
    yield "hold", pair(alert, 30, overloaded, 16, 15)
    yield "shadow", Pair(alert, 30, overloaded(20), overloaded(20, enforced="false"))
    yield "unused", Pair(alert, 30, overloaded(20), overloaded(20, traffic=0))

    alert = "BreakerOpen"
    yield "hold", pair(alert, 10, lambda n: breaker([0] * (10 - n) + [2] * n), 6, 5)
    yield "unused", Pair(alert, 6, breaker([2] * 6), breaker([2] * 6, trips=[1, 0, 0, 0, 0, 0]))

    def flaps(times):
        return breaker([2, 0, 0, 0] * times + [0] * (20 - 4 * times))

    yield "count", pair("BreakerFlapping", 20, flaps, 3, 2)
    yield "count", pair("PoolExhausted", 3, lambda n: burst(calls, "pool_timeout", n, 3), 3, 2)

    alert = "PoolQueueing"
    yield "share", Pair(alert, 10, pool_waits(101, 899), pool_waits(99, 901))
    yield "count", Pair(alert, 20, pool_waits(1, 1), pool_waits(0.9, 1))
    yield "batch", Pair(alert, 10, pool_waits(9, 1), pool_waits(9, 1, policy="batch"))

    def errors(values):
        return [series("internal_errors_total", values, where="span")]

    alert = "InternalErrors"
    yield "first", pair(alert, 40, errors, [None] * 11 + [1] * 30, [None] * 10 + [1] * 31)
    yield "later", pair(alert, 40, errors, [1] * 40 + [2], [1] * 41)
    yield "at start-up", pair(alert, 3, errors, [1] * 4, [])

    def scraped(minutes):
        return [series("info", [1] * minutes + ["stale"], job="gone")]

    yield "one job of two", pair("MetricsMissing", 20, scraped, 10, 11)


PAIRS = [
    pytest.param(pair, id=f"{pair.alert}: {name}")
    for name, pair in (
        *burn_pairs("CallsFailing", calls, "server_error"),
        *burn_pairs("BudgetsExceeded", budgets, "exceeded"),
        *share_pairs("CallsRejected", calls, "client_error", 500, 5),
        *share_pairs("StreamsTruncated", calls, "truncated", 10, 3),
        *share_pairs("TimeoutsHigh", calls, "idle_timeout", 10, 5),
        *share_pairs("ToolFailing", tools, "other", 100, 5),
        *share_pairs("RetriesNotHelping", calls, "server_error", 500, 10, retried="true"),
        *other_pairs(),
    )
]


@pytest.fixture
def promtool(tmp_path):
    def run(*tests):
        path = tmp_path / "cases.yml"
        path.write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": list(tests)}))
        command = [program("promtool"), "test", "rules", path]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


def case(name, inputs, minute, expression, value):
    """Expect `value` of the expression, or nothing if it is None, from a process that is up."""
    expected = [] if value is None else [{"labels": "{}", "value": value}]
    return {
        "name": name,
        "interval": "1m",
        "input_series": [series("info", [1] * (minute + 1)), *inputs],
        "promql_expr_test": [
            {"expr": expression, "eval_time": f"{minute}m", "exp_samples": expected}
        ],
    }


@pytest.mark.parametrize("pair", PAIRS)
def test_an_alert_fires_just_over_its_threshold_and_not_just_under(pair, promtool):
    labels = f'alertname="Llmtrace{pair.alert}", window="{pair.window}", alertstate="firing"'
    firing = f"count(ALERTS{{{labels}}})"
    promtool(
        case("over", pair.over, pair.minute, firing, 1),
        case("under", pair.under, pair.minute, firing, None),
    )


def test_every_alert_has_such_a_case():
    covered = {(f"Llmtrace{p.values[0].alert}", p.values[0].window) for p in PAIRS}
    assert covered == {(rule["alert"], rule["labels"].get("window", "")) for rule in ALERTS}


HEALTHY = calls("ok", [100] * 90)
QUIET = {
    "failures that a retry fixed": [
        HEALTHY,
        calls("ok", [10] * 90, retried="true"),
        retries([10] * 90),
        counter("attempts_total", [10] * 90, outcome="first_token_timeout", **MODEL),
    ],
    "a shadow breaker": breaker([2] * 20 + [2, 0, 0, 0] * 17, enforced="false"),
    "one outage that ten replicas' breakers saw": [
        each for n in range(10) for each in breaker([2, 2] + [0] * 88, instance=n)
    ],
    "one failure of each kind in a quiet service": [
        *burst(calls, "idle_timeout", 1, 90, retried="true"),
        *burst(calls, "truncated", 1, 90),
        *burst(calls, "pool_timeout", 1, 90),
        *burst(calls, "client_error", 1, 90),
        *burst(tools, "other", 1, 90),
        *burst(budgets, "exceeded", 1, 90),
        warnings([0, 1] + [0] * 90),
    ],
    "callers that walk away": [calls("abandoned", [50] * 90), calls("cancelled", [50] * 90)],
    "filtered content and some bad requests": [
        HEALTHY,
        calls("content_filter", [50] * 90),
        calls("client_error", [50] * 90),
    ],
    "old failures of a process that Prometheus has just found": [
        series("info", [None] * 5 + [1] * 85, instance="b"),
        series("calls_total", [None] * 5 + [900] * 85, outcome="truncated", instance="b"),
    ],
    "old failures after a long gap in the scrapes": [
        series("info", [1] + [None] * 20 + [1] * 70, instance="b"),
        series("calls_total", [900] + [None] * 20 + [900] * 70, outcome="truncated", instance="b"),
    ],
}


@pytest.mark.parametrize("name", QUIET)
def test_no_alert_ever_fires_on(name, promtool):
    ever = 'count(max_over_time(ALERTS{alertstate="firing"}[2h]))'
    promtool(case(name, QUIET[name], 88, ever, None))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        pytest.param([None, None, 50, 50, 50, 50], 50, id="a new series"),
        pytest.param([10, 12, "stale", None, 20, 21], 11, id="failed scrapes"),
        pytest.param([100, 110, 3, 5, 5, 5], 15, id="a restart"),
    ],
)
def test_recorded_counts_are_exact_across(values, expected, promtool):
    recorded = "sum(sum_over_time(model:llmtrace_calls:increase1m[1h]))"
    promtool(case("count", [series("calls_total", values)], 5, recorded, expected))


def test_metrics_that_never_arrived_are_missing(promtool):
    firing = 'count(ALERTS{alertname="LlmtraceMetricsMissing", alertstate="firing"})'
    promtool(
        case("over", [], 10, firing, 1) | {"input_series": []},
        case("under", [], 9, firing, None) | {"input_series": []},
    )


def test_a_page_says_what_failed_and_how_much(promtool):
    page = {
        "exp_labels": {"job": "app", "severity": "critical", "window": "1h", **MODEL},
        "exp_annotations": {
            "summary": "Model calls are failing, even after their retries.",
            "description": "app: 25% of calls to openai gpt-5 failed in the last 1h.",
            "runbook_url": "runbooks.md#llmtracecallsfailing",
        },
    }
    check = {"alertname": "LlmtraceCallsFailing", "eval_time": "5m", "exp_alerts": [page]}
    inputs = mix(calls, "server_error", 250, 5)
    promtool(case("page", inputs, 5, "count(ALERTS)", 3) | {"alert_rule_test": [check]})


def test_the_rules_pass_promtools_lint():
    subprocess.run([program("promtool"), "check", "rules", "--lint-fatal", RULES], check=True)


def test_the_committed_rules_are_the_generators_output():
    for name, text in rules.files().items():
        assert (ROOT / name).read_text() == text, "run `python -m mixin`"


def test_each_alert_has_a_runbook_of_four_parts_and_a_line_in_the_docs():
    _, *sections = re.split(r"^## ", (ROOT / "alerts/runbooks.md").read_text(), flags=re.M)
    parts = {text.split()[0]: re.findall(r"\*\*(\w+)\.\*\*", text) for text in sections}
    names = {rule["alert"] for rule in ALERTS}
    assert parts == {name: ["Meaning", "Impact", "Diagnosis", "Mitigation"] for name in names}
    assert set(re.findall(r"`(Llmtrace\w+)`", (ROOT / "docs/alerts.md").read_text())) == names

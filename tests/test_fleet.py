import time
from base64 import b64encode
from itertools import repeat
from statistics import median

import pytest

from llmtrace import _fleet
from llmtrace._core.adaptive import AdaptiveTimeout
from llmtrace._core.sizes import SIZE_CLASSES, size_class
from llmtrace._fleet import fleet_samples
from llmtrace._sinks.catalog import FIRST_TOKEN
from tests.metric_sources import dead_server, histogram, prometheus, query_result, serving
from tests.replay import count_cuts, replay, synthetic

LABELS = {"provider": "openai", "model": "m", "size": "small"}


def first_tokens(model, waits, size="small", **labels):
    return histogram(FIRST_TOKEN, waits, provider="openai", model=model, size=size, **labels)


def fleet_at(minutes_ago):
    """Old processes made a call a minute; those that started 10 minutes ago then sat idle."""
    values = first_tokens("got-faster", [40] * 5000 + [0.9] * (70 - minutes_ago))
    values |= first_tokens("retired", [1] * 500)
    values |= first_tokens("restarted", [1.9] * ((70 - minutes_ago) % 30))
    if minutes_ago <= 10:
        trace = synthetic(dead=0, calls=400)
        for size in SIZE_CLASSES:
            waits = [seconds for bytes_, seconds in trace if size_class(bytes_) == size]
            values |= first_tokens("sized", waits, size)
        values |= first_tokens("thinker", [1.2] * 15, effort="low", instance="a", policy="agent")
        values |= first_tokens("thinker", [1.2] * 15, effort="low", instance="b", policy="batch")
        values |= first_tokens("thinker", [25] * 30, effort="high")
        values |= first_tokens("rare", [1] * 5)
        values |= first_tokens("off-the-scale", [5000] * 30)
    return values


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    scrapes = {minutes: fleet_at(minutes) for minutes in range(70, 0, -1)}
    with (
        prometheus(tmp_path_factory.mktemp("fleet"), scrapes) as url,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(_fleet, "TIMEOUT", 60)  # for a loaded machine
        return fleet_samples(url + "/")


def waits_of(samples, model, effort=""):
    return {seconds for _, seconds in samples["openai", model, effort]}


def test_a_warm_start_cuts_no_live_call_and_beats_the_initial_limit(samples):
    controller = AdaptiveTimeout()
    controller.seed(samples["openai", "sized", ""])
    assert controller.learned
    assert 2.4 < controller.limit(1000) < 4
    trace = synthetic(dead=0, calls=300, seed=5)
    limits = replay(controller, trace)
    assert count_cuts(trace, limits) == 0
    assert median(limits[:20]) < 6
    assert not controller.overloaded


def test_efforts_are_kept_apart_and_processes_are_added_up(samples):
    assert waits_of(samples, "thinker", "low") == {1.5}
    assert waits_of(samples, "thinker", "high") == {30}


def test_only_the_last_hour_counts_across_restarts_too(samples):
    assert waits_of(samples, "got-faster") == {1}
    assert waits_of(samples, "restarted") == {2}
    assert ("openai", "retired", "") not in samples


def test_a_few_calls_are_no_basis(samples):
    assert ("openai", "rare", "") not in samples


def test_waits_beyond_the_last_bucket_stay_finite(samples):
    assert waits_of(samples, "off-the-scale") == {900}


def test_an_empty_prometheus_gives_nothing(tmp_path):
    with prometheus(tmp_path, {1: {"up": 1}}) as url:
        assert fleet_samples(url) == {}


def buckets(bound="1.0", count="50", **labels):
    labels = LABELS | labels
    return query_result((labels | {"le": bound}, count), (labels | {"le": "+Inf"}, count))


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"<html>Sign in</html>",
        b'{"status": "\xff"}',
        b'{"status": "error", "data": {"result": []}}',
        b'{"status": "success", "data": {"result": [1]}}',
        b'{"x":' + b"[" * 100_000,
        query_result((LABELS | {"le": "+Inf"}, "50")),
        *(buckets(count=count) for count in ("NaN", "+Inf", "-50", "1e308", "many")),
        *(buckets(bound=bound) for bound in ("NaN", "-1", "soon", "")),
        buckets(size="tiny"),
    ],
    ids=lambda reply: str(len(reply)),
)
def test_nonsense_gives_nothing(reply):
    with serving(reply) as url:
        assert fleet_samples(url) == {}


def test_an_error_status_gives_nothing_and_says_why(caplog):
    with serving(buckets(), status=503) as url:
        assert fleet_samples(url) == {}
    assert "status 503" in caplog.text


@pytest.mark.parametrize(("accepts", "cause"), [(False, "cannot connect"), (True, "0.2 s")])
def test_a_dead_server_gives_nothing(accepts, cause, monkeypatch, caplog):
    monkeypatch.setattr(_fleet, "TIMEOUT", 0.2)
    with dead_server(accepts=accepts) as url:
        assert fleet_samples(url) == {}
    assert cause in caplog.text


def test_a_trickle_is_given_up(monkeypatch, caplog):
    def trickle(_request):
        while True:
            time.sleep(0.02)
            yield b" "

    monkeypatch.setattr(_fleet, "TIMEOUT", 0.2)
    with serving(trickle) as url:
        assert fleet_samples(url) == {}
    assert "within 0.2 s" in caplog.text


def test_an_endless_reply_is_given_up(monkeypatch, caplog):
    monkeypatch.setattr(_fleet, "TIMEOUT", 60)
    with serving(lambda _: repeat(b" " * 65_536)) as url:
        assert fleet_samples(url) == {}
    assert "32 MiB" in caplog.text


def test_only_http_is_read(tmp_path, caplog):
    (tmp_path / "api/v1").mkdir(parents=True)
    (tmp_path / "api/v1/query").write_bytes(buckets())
    assert fleet_samples(tmp_path.as_uri()) == {}
    assert "not a valid URL" in caplog.text


def test_a_login_and_a_path_prefix_are_sent():
    seen = []

    def reply(request):
        seen.append((request.path.partition("?")[0], request.headers["Authorization"]))
        return [buckets()]

    with serving(reply) as url:
        found = fleet_samples(url.replace("//", "//ops:p%40ss@") + "/prom/")
    assert waits_of(found, "m") == {1}
    assert seen == [("/prom/api/v1/query", "Basic " + b64encode(b"ops:p@ss").decode())]

import re
import tomllib
from fnmatch import fnmatchcase

import pytest
import typer
from typer.testing import CliRunner

from llmtrace._cli.tune import tune
from llmtrace._settings import load
from llmtrace._sinks.catalog import ATTEMPTS, CALLS, CONNECT, DURATION, FIRST_TOKEN, IDLE
from tests.metric_sources import dead_server, histogram, outcomes, page, prometheus, serving

app = typer.Typer()
app.command()(tune)


def run(*arguments):
    return CliRunner().invoke(app, arguments)


def model(name, *, provider="openai", first_token=4.0, calls=200, failures=()):
    labels = {"provider": provider, "model": name, "policy": "agent"}
    results = ["ok"] * calls + list(failures)
    return (
        histogram(CONNECT, [0.04] * calls, **labels)
        | histogram(FIRST_TOKEN, [first_token] * calls, size="small", **labels)
        | histogram(IDLE, [9] * calls, **labels)
        | histogram(DURATION, [80] * calls, **labels)
        | outcomes(ATTEMPTS, results, **labels)
        | outcomes(CALLS, results, **labels)
    )


def tuned(values, *options):
    with serving(page(values)) as url:
        result = run(f"{url}/metrics", *options)
    assert result.exit_code == 0, result.output
    return result.stdout


def recommended(output):
    policy = tomllib.loads(output[output.index("[policies.tuned]") :])["policies"]["tuned"]
    assert policy["extends"] == "agent"
    return policy.get("models", {})


def test_it_prints_percentiles_timeout_shares_and_limits():
    output = tuned(model("gpt-5", failures=["first_token_timeout"]))
    assert re.search(r"first_token +200 +4.00 s +4.80 s +4.90 s +4.98 s +0.5%", output)
    assert "201 calls, 0.5% timed out" in output
    assert "raising a limit" not in output
    assert recommended(output) == {
        "gpt-5": {"connect": 2, "first_token": 8, "idle": 20, "total": 180, "total_unstreamed": 135}
    }


def test_the_block_loads_as_settings(tmp_path):
    path = tmp_path / "llmtrace.toml"
    path.write_text(tuned(model("gpt-5") | model("slow", first_token=100), "--toml"))
    policy = load(str(path)).policy_named("tuned")
    assert policy.rules_for("gpt-5").first_token == 8
    assert policy.rules_for("slow").first_token == 180
    assert policy.rules_for("another").first_token == "adaptive"


def test_frequent_timeouts_get_advice_for_their_own_causes_worst_first():
    failures = ["idle_timeout"] * 2 + ["pool_timeout"] * 5 + ["rate_limited"] * 30
    output = tuned(model("gpt-5", failures=failures))
    assert "Before raising a limit" in output
    assert re.findall(r"^- (\w+), (\S+):", output, re.M) == [
        ("pool_timeout", "2.1%"),
        ("idle_timeout", "0.8%"),
    ]


def test_a_model_that_never_answered_gets_advice_and_no_limits():
    output = tuned(model("dead", calls=0, failures=["connect_timeout"] * 50))
    assert "connect_timeout, 100.0%" in output
    assert recommended(output) == {}


def test_rare_long_prompts_set_the_first_token_limit():
    labels = {"provider": "openai", "model": "m", "size": "huge"}
    values = model("m", calls=5000) | histogram(FIRST_TOKEN, [25] * 20, **labels)
    assert recommended(tuned(values))["m"]["first_token"] == 45


def test_a_model_with_two_providers_gets_the_longer_limit():
    values = model("m", provider="azure", first_token=9) | model("m")
    assert recommended(tuned(values))["m"]["first_token"] == 15


def test_nothing_is_recommended_without_evidence():
    unstreamed = histogram(DURATION, [4] * 50, provider="openai", model="unstreamed")
    output = tuned(model("new", calls=5) | model("other") | unstreamed)
    assert '"new" has under 20 samples' in output
    assert recommended(output) == {"unstreamed": {"total": 30, "total_unstreamed": 10}}


@pytest.mark.parametrize(
    "name",
    [
        "ft:gpt-4.1:acme/x",
        "[/bold] [red]x :smile:",
        'a"]\nextends = "batch"\n#',
        "back\\slash\\n",
        "模型 \U0001f600",
        "\x1b[2J\x7f\x85\u2028\t",
        "long " * 39 + "name",
    ],
)
def test_any_name_stays_text(name):
    output = tuned(model(name) | model(name + "!", calls=1))
    assert list(recommended(output)) == [name]
    assert "\x1b" not in output
    if name.isprintable() and len(name) < 50:
        assert f"{name} (openai)" in output


def test_a_name_with_wildcards_matches_only_itself():
    [pattern] = recommended(tuned(model("gpt[5]*")))
    assert fnmatchcase("gpt[5]*", pattern)
    assert not fnmatchcase("gpt5-mini", pattern)


def test_a_page_at_any_path_is_read():
    with serving(page(model("m"))) as url:
        assert list(recommended(run(f"{url}/stats").stdout)) == ["m"]


@pytest.fixture(scope="module")
def prometheus_url(tmp_path_factory):
    values = model('gpt-5 "β"', failures=["idle_timeout"] * 9)
    scrapes = dict.fromkeys(range(30, 0, -1), values)
    with prometheus(tmp_path_factory.mktemp("tune"), scrapes) as url:
        yield url


def test_prometheus_and_the_page_give_the_same_report(prometheus_url):
    expected = tuned(model('gpt-5 "β"', failures=["idle_timeout"] * 9))
    assert run(prometheus_url).stdout == expected


def assert_fails(result, cause):
    assert result.exit_code == 1
    assert result.stdout == ""
    assert cause in result.stderr


def test_a_quiet_window_and_wrong_paths_of_prometheus_are_explained(prometheus_url):
    assert_fails(run(prometheus_url, "--window", "10m"), "widen --window")
    assert_fails(run(f"{prometheus_url}/metrics"), "the service's own page")
    assert_fails(run(f"{prometheus_url}/nothing"), "status 404")


@pytest.mark.parametrize(
    ("reply", "status", "cause"),
    [
        (b"<html>Grafana</html>", 200, "not a metrics page"),
        (b"", 401, "status 401"),
        (b'llmtrace_calls_total{model="m} 1', 200, "malformed"),
        (b'llmtrace_calls_total{model="m"} NaN', 200, "not a count"),
        (b'llmtrace_calls_total{model="m"} 1 ' + b"9" * 400, 200, "malformed"),
    ],
)
def test_a_wrong_reply_is_explained(reply, status, cause):
    with serving(reply, status) as url:
        assert_fails(run(url), cause)


@pytest.mark.parametrize(("accepts", "cause"), [(False, "cannot connect"), (True, "within 0.2 s")])
def test_an_unreachable_server_is_explained_without_its_password(accepts, cause):
    with dead_server(accepts=accepts) as url:
        result = run(url.replace("//", "//ops:hunter2@"), "--timeout", "0.2")
    assert_fails(result, cause)
    assert "hunter2" not in result.output


def test_bad_arguments_are_explained():
    with serving(page(model("m"))) as url:
        for bad in (url.removeprefix("http://"), f"{url}x", f"{url}/a b", "http://[", ""):
            assert_fails(run(bad), "http://HOST:PORT")
        assert_fails(run(url, "--window", "1h]) or up"), "--window")
        assert_fails(run(url, "--timeout", "0"), "--timeout")

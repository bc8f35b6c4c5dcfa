"""The controller end to end, through a real SDK."""

import pytest

import llmtrace
from llmtrace.testing import Reply
from tests.clients import both

BOUNDS = {"first_token_floor": 0.5, "first_token_ceiling": 20, "max_wait": 0.01}


def learn(sdk, provider):
    provider.script(Reply("a b"))
    for _ in range(40):
        sdk.ask()


@pytest.mark.parametrize("name", both("openai"))
def test_a_dead_call_is_cut_early_and_the_last_attempt_is_waited_for(name, seen, provider, connect):
    sdk = connect(name)
    with llmtrace.policy("agent", **BOUNDS):
        learn(sdk, provider)
        assert seen.gauge("limit_seconds", phase="first_token", enforced="true", size="small") < 1
        provider.script(Reply(fault="stall", keep_alive=0.05), Reply("slow", first_token=1.5))
        assert sdk.ask() == "slow"
    assert seen.outcomes[-2:] == ["first_token_timeout", "ok"]
    assert seen.attempts[-2].attributes["llmtrace.total"] < 2
    assert seen.count("limit_cuts_total", phase="first_token", enforced="true") >= 1


@pytest.mark.parametrize("name", both("openai"))
def test_without_a_retry_to_give_an_attempt_is_not_cut(name, seen, provider, connect):
    sdk = connect(name)
    with llmtrace.policy("agent", **BOUNDS):
        learn(sdk, provider)
        # Spend the allowance of retries: a fifth of 62 calls.
        for _ in range(22):
            provider.script(Reply(status=429), Reply())
            try:
                sdk.ask()
            except sdk.base_error:
                break
        before = provider.request_count
        provider.script(Reply("slow", first_token=1.2))
        assert sdk.ask() == "slow"
    assert provider.request_count == before + 1


def test_the_idle_limit_is_learned_and_its_cuts_do_not_trip_the_breaker(seen, provider, connect):
    sdk = connect("openai")
    with llmtrace.policy("agent", idle_floor=0.4, breaker_rule="count", breaker_failures=1):
        learn(sdk, provider)
        provider.script(Reply("a b", fault="stall", after=1), Reply("a b"))
        with pytest.raises(sdk.timeout):
            sdk.ask()
        assert sdk.ask() == "a b"
    assert seen.attempts[-2].attributes["llmtrace.idle"] < 5


def test_under_observe_limits_and_cuts_are_only_published(seen, provider, connect):
    sdk = connect("openai")
    learn(sdk, provider)
    sdk.ask(stream=False)
    assert seen.gauge("limit_seconds", phase="first_token", enforced="false", size="small") == 2
    assert seen.gauge("limit_seconds", phase="total", enforced="false") > 0
    provider.script(Reply("slow", first_token=2.3))
    assert sdk.ask() == "slow"
    assert seen.count("limit_cuts_total", enforced="false") == 1


def test_the_rule_of_thumb_is_a_setting(seen, provider, connect):
    llmtrace.instrument(controller="rule_of_thumb")
    learn(connect("openai"), provider)
    assert seen.gauge("limit_seconds", phase="first_token", size="small") == 8

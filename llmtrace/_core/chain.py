"""The chain of timeouts around a request, and what can be wrong with it."""

from itertools import pairwise
from math import inf

from msgspec import Struct

from llmtrace._core.policy import TOOL_RULES, TOOL_TIMEOUTS, Policy, Rules
from llmtrace._core.retry import backoff
from llmtrace._core.validation import Seconds


class Timeouts(Struct, frozen=True):
    """Outermost first. `model` and `tool` are shares of `request`. Infinity means not set."""

    client: Seconds = inf
    gateway: Seconds = inf
    request: Seconds = inf
    model: Seconds = inf
    tool: Seconds = inf


def inside(outer: float) -> float:
    """The longest timeout whose answer still beats an outer one."""
    return min(outer * 0.95, outer - 0.1)


def first_try(rules: Rules) -> float:
    """The first-token limit of an attempt that may be retried, before anything is learned."""
    if rules.first_token != "adaptive":
        return rules.first_token
    return max(rules.first_token_floor, rules.first_token_ceiling / 4)


def problems(timeouts: Timeouts, policy: Policy) -> list[str]:
    """A sentence for each fault, with its fix."""
    layers = _set(timeouts, "client", "gateway", "request")
    shares = _set(timeouts, "model", "tool")
    pairs = [*pairwise(layers), *((outer, share) for outer in layers[-1:] for share in shares)]
    found = [problem for outer, inner in pairs if (problem := _order_problem(outer, inner))]
    if layers and len(shares) == 2 and timeouts.model + timeouts.tool > layers[-1][1]:
        name, seconds = layers[-1]
        found.append(
            f"overbooked: model ({timeouts.model:g} s) and tool ({timeouts.tool:g} s) add up to "
            f"more than {name} ({seconds:g} s). Lower them, or raise {name}."
        )
    outermost = layers[-1][1] if layers else inf
    for model, rules in [("", policy.rules), *policy.models.items()]:
        if rules.rollout:
            what = f"policy {policy.name}" + (f" for {model}" if model else "")
            found += _retry_problem(what, rules, first_try(rules), min(timeouts.model, outermost))
    if timeouts.tool < inf:
        found += _retry_problem("a query tool", TOOL_RULES, TOOL_TIMEOUTS["query"], timeouts.tool)
    return found


def _set(timeouts: Timeouts, *names: str) -> list[tuple[str, float]]:
    return [(name, seconds) for name in names if (seconds := getattr(timeouts, name)) < inf]


def _order_problem(outer: tuple[str, float], inner: tuple[str, float]) -> str | None:
    (outer_name, limit), (name, seconds) = outer, inner
    if seconds <= inside(limit):
        return None
    fix = f"Lower {name} to {max(0, inside(limit)):g} s or less, or raise {outer_name}."
    if seconds > limit:
        return (
            f"inverted: {outer_name} gives up at {limit:g} s, but {name} works on until "
            f"{seconds:g} s, for nobody. {fix}"
        )
    return (
        f"flat: {name} ({seconds:g} s) ends with {outer_name} ({limit:g} s), so there is no time "
        f"to send a fallback. {fix}"
    )


def _retry_problem(what: str, rules: Rules, each: float, room: float) -> list[str]:
    attempts = 1 if rules.across_attempts else rules.max_attempts
    needed = attempts * each + sum(backoff(rules, number, 1.0) for number in range(1, attempts))
    if needed <= room or rules.max_attempts == 1:
        return []
    return [
        f"retries cannot fit: {what} needs {needed:g} s for {rules.max_attempts} attempts and "
        f"their waits, but has {room:g} s. Allow more time, or lower its limit or attempts."
    ]

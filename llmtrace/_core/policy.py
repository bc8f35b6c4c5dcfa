"""Policies: named sets of limits, with the presets that users extend."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from llmtrace._core.breaker import BreakerRules
from llmtrace._core.validation import Count, Seconds, SettingsError, Switch, Wait, checked_table

Limit = Annotated[
    Seconds | Literal["adaptive"], Meta(description='a number of seconds above 0, or "adaptive"')
]
Percent = Annotated[float, Meta(ge=0, le=100, description="a percentage from 0 to 100")]
Slots = Annotated[Count | None, Meta(description="a whole number from 1 to 100000")]


class Rules(BreakerRules, frozen=True, kw_only=True):
    """What a policy asks of a call to one model. The defaults are `agent`'s."""

    connect: Seconds = 5.0
    first_token: Limit = "adaptive"
    first_token_floor: Seconds = 2.0
    first_token_ceiling: Seconds = 60.0
    idle: Limit = "adaptive"
    idle_floor: Seconds = 15.0
    idle_ceiling: Seconds = 30.0
    total: Seconds = 300.0
    total_unstreamed: Seconds = 120.0
    across_attempts: Switch = False
    heartbeats: Switch = False
    max_attempts: Count = 2
    base_wait: Wait = 0.5
    max_wait: Wait = 2.0
    resend_unstreamed: Switch = False
    idempotency_key: Switch = False
    max_concurrent: Slots = None
    rollout: Percent = 100.0

    @property
    def longest_first_token(self) -> float:
        return self.first_token_ceiling if self.first_token == "adaptive" else self.first_token

    @property
    def longest_idle(self) -> float:
        return self.idle_ceiling if self.idle == "adaptive" else self.idle

    def enforces(self, trace_id: int, overall_rollout: float) -> bool:
        # A remainder, so that the choice is independent of OpenTelemetry's ratio sampler.
        return trace_id % 10_000 < min(self.rollout, overall_rollout) * 100

    def changed(self, overrides: Mapping[str, object], prefix: str = "") -> "Rules":
        values = checked_table(overrides, RULE_TYPES, prefix)
        if "first_token" in values:
            values.setdefault("across_attempts", False)
        if "total" in values:
            values.setdefault("total_unstreamed", values["total"])
        rules = structs.replace(self, **values)
        for lower, upper in _ORDERED:
            if getattr(rules, lower) <= getattr(rules, upper):
                continue
            if lower in values and upper in values:
                raise SettingsError(f"{prefix}{lower} is above {upper}; lower it, or raise {upper}")
            # The bound that was left alone makes way for the one that was set.
            moved, fixed = (upper, lower) if lower in values else (lower, upper)
            rules = structs.replace(rules, **{moved: values[fixed]})
        return rules


RULE_TYPES = {field.name: field.type for field in structs.fields(Rules)}
_ORDERED = (
    ("first_token_floor", "first_token_ceiling"),
    ("idle_floor", "idle_ceiling"),
    ("breaker_min_calls", "breaker_window"),
    ("breaker_successes", "breaker_probes"),
)


class Policy(Struct, frozen=True):
    name: str
    rules: Rules
    models: dict[str, Rules] = {}

    def rules_for(self, model: str) -> Rules:
        """An exact name wins, then the longest pattern that matches."""
        if not self.models:
            return self.rules
        if model in self.models:
            return self.models[model]
        matches = [pattern for pattern in self.models if fnmatchcase(model, pattern)]
        return self.models[max(matches, key=len)] if matches else self.rules

    def changed(self, overrides: Mapping[str, object], prefix: str = "") -> "Policy":
        models = {name: rules.changed(overrides, prefix) for name, rules in self.models.items()}
        return Policy(self.name, self.rules.changed(overrides, prefix), models)


PRESETS = {
    policy.name: policy
    for policy in (
        # In shadow, breakers and controllers use agent's values.
        Policy("observe", Rules(rollout=0.0)),
        Policy("agent", Rules()),
        Policy(
            "interactive",
            Rules(
                connect=1.0,
                first_token=3.0,
                idle=10.0,
                total=120.0,
                total_unstreamed=3.0,
                across_attempts=True,
                max_wait=0.2,
            ),
        ),
        Policy(
            "batch",
            Rules(
                connect=10.0,
                first_token=120.0,
                idle=60.0,
                total=600.0,
                total_unstreamed=600.0,
                max_attempts=4,
                max_wait=8.0,
                max_concurrent=16,
            ),
        ),
    )
}

TOOL_TIMEOUTS = {"query": 5.0, "write": 10.0, "compute": 20.0}
TOOL_RULES = Rules(max_attempts=3, breaker_rule="count")

"""`policy()`: choose the limits for the model calls inside a block."""

from typing import Any

from llmtrace import _settings
from llmtrace._blocks import Block
from llmtrace._core.policy import PRESETS, Policy
from llmtrace._core.validation import SettingsError
from llmtrace._scope import Scope


class policy(Block[None]):
    """Enforce a policy's limits, retries and breakers, as a context manager or a decorator.

    `name` is a preset (observe, interactive, agent, batch) or a policy from the settings.
    `overrides` are any of its keys, such as `first_token=5` or `max_attempts=3`.
    """

    def __init__(self, name: str, **overrides: object) -> None:
        super().__init__()
        if name == "observe" and overrides:
            raise SettingsError("observe enforces nothing; put these overrides on another policy")
        settings = _settings.current()
        named = PRESETS["agent"] if settings.disabled else settings.policy_named(name)
        self.chosen: Policy = named.changed(overrides) if overrides else named

    def open(self, outer: Scope) -> tuple[dict[str, Any], None]:
        return {"policy": self.chosen}, None

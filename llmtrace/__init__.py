"""See where each LLM call's time goes, and put a limit on it."""

from llmtrace._budget import Budget, budget, current_budget
from llmtrace._core.adaptive import AdaptiveTimeout
from llmtrace._core.reasons import Reason
from llmtrace._core.validation import SettingsError
from llmtrace._errors import (
    BudgetExceeded,
    Failure,
    Refused,
    StreamInterrupted,
    ToolTimeout,
    failure,
)
from llmtrace._instrument import instrument, uninstrument
from llmtrace._policy import policy
from llmtrace._scope import carry
from llmtrace._steps import stage
from llmtrace._tools import current_idempotency_key, guard_tool
from llmtrace._version import __version__

__all__ = [
    "AdaptiveTimeout",
    "Budget",
    "BudgetExceeded",
    "Failure",
    "Reason",
    "Refused",
    "SettingsError",
    "StreamInterrupted",
    "ToolTimeout",
    "__version__",
    "budget",
    "carry",
    "current_budget",
    "current_idempotency_key",
    "failure",
    "guard_tool",
    "instrument",
    "policy",
    "stage",
    "uninstrument",
]

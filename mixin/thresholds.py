"""Every number that an alert depends on. All times are in minutes."""

from typing import NamedTuple


class Share(NamedTuple):
    """Met when over `share` of a window's events are bad, and there are `at_least` bad ones."""

    share: float
    window: int
    at_least: int
    hold: int = 5


class Burn(NamedTuple):
    """Met when both windows spend the error allowance over `factor` times too fast."""

    factor: float
    long: int
    short: int
    hold: int
    severity: str


# Where your team reads the runbooks. Each alert links to this, with its name as the anchor.
RUNBOOKS = "runbooks.md"

# The share of calls that should succeed, and of budgets that should end in time.
CALL_OBJECTIVE = 0.99
BUDGET_OBJECTIVE = 0.99

# The long window shows that the damage matters, the short one that it is still going on.
# The rows stand for 2%, 5% and 10% of a 30-day allowance.
BURNS = (
    Burn(factor=14.4, long=60, short=5, hold=2, severity="critical"),
    Burn(factor=6, long=6 * 60, short=30, hold=15, severity="critical"),
    Burn(factor=3, long=24 * 60, short=2 * 60, hold=60, severity="warning"),
)
# In a quiet service one failure is a large share. Lower this only if every call is precious.
BURN_AT_LEAST = 5

# Some 4xx are normal (a prompt that is too long). A majority is a dead key or a retired model.
REJECTED = Share(0.5, window=10, at_least=5)

# Both count calls after their retries, so an adaptive cut that was made good is left out.
TIMEOUTS = Share(0.01, window=30, at_least=5)
TRUNCATED = Share(0.01, window=30, at_least=3)

# Raise this if your tools raise exceptions as ordinary answers.
TOOL_FAILURES = Share(0.1, window=15, at_least=5)

# Retries for each call. Keep it under 0.2, where llmtrace caps its own retries.
RETRY_STORM = Share(0.15, window=10, at_least=20)
# Of the calls that were retried, those that failed anyway.
RETRIES_WASTED = Share(0.5, window=15, at_least=10)

# First-token time is compared with its own past, for each model, prompt size and effort.
FIRST_TOKEN_QUANTILE = 0.9
FIRST_TOKEN_WINDOW = 15
FIRST_TOKEN_AT_LEAST = 20  # streams in the window; a quantile of fewer is noise
FIRST_TOKEN_FACTOR = 2
FIRST_TOKEN_FLOOR_SECONDS = 1  # nobody minds 0.2 s turning into 0.5 s
FIRST_TOKEN_HOLD = 15

# "Usual" is the day that ended an hour ago, so that an incident is not its own baseline.
BASELINE_WINDOW = 24 * 60
BASELINE_OFFSET = 60
BASELINE_AT_LEAST = 60  # minutes of first-token history

# Budgets that reach their warning mark. The share must also be this many times the usual one.
WARNINGS = Share(0.1, window=30, at_least=5, hold=10)
WARNINGS_FACTOR = 2

# A breaker that trips once and recovers has done its job, and should wake nobody.
BREAKER_OPEN_HOLD = 5
BREAKER_FLAPS = 3  # recoveries in the window
BREAKER_FLAP_WINDOW = 30

CEILING_HOLD = 15

# Calls that gave up waiting for a connection or a slot.
POOL_TIMEOUTS_AT_LEAST = 3
POOL_TIMEOUTS_WINDOW = 10
# Attempts that waited long for one. The wait must be a bucket bound of the histogram.
POOL_WAIT_SECONDS = 1.0
POOL_QUEUEING = Share(0.1, window=10, at_least=10)
POOL_QUEUEING_POLICIES = "batch"  # a regular expression: policies that queue on purpose

INTERNAL_ERRORS_WINDOW = 30

# The hold outlasts a restart. A service that is gone for good is forgotten after the memory.
MISSING_HOLD = 10
MISSING_MEMORY = 6 * 60

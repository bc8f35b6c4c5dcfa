"""Each model's measured figures, and the limits that follow from them."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import ceil

from llmtrace._core.reasons import TIMEOUTS
from llmtrace._metrics_reader import Buckets, MetricsPage, Prometheus, ReadError, Source, WrongReply
from llmtrace._sinks import catalog

PHASES = {
    "connect": catalog.CONNECT,
    "first_token": catalog.FIRST_TOKEN,
    "idle": catalog.IDLE,
    "total": catalog.DURATION,
}
TIMEOUT_OUTCOMES = (*sorted(TIMEOUTS), "budget")
TOO_MANY_TIMEOUTS = 0.01
FEWEST_SAMPLES = 20
LONGEST_LIMIT = 3600

# Setting: its phase, the multiple of that phase's p99, and the least value in seconds.
RECIPES = {
    # One lost SYN is resent after a second.
    "connect": ("connect", 1.5, 2),
    "first_token": ("first_token", 1.5, 2),
    # A stream that is cut after its first output cannot be retried, so these get more room.
    "idle": ("idle", 2, 15),
    "total": ("total", 2, 30),
    "total_unstreamed": ("total", 1.5, 10),
}


@dataclass
class Model:
    provider: str
    name: str
    phases: dict[str, Buckets] = field(default_factory=dict)
    # One for each size class and effort.
    first_token_parts: list[Buckets] = field(default_factory=list)
    # Counts by outcome.
    calls: dict[str, float] = field(default_factory=dict)
    attempts: dict[str, float] = field(default_factory=dict)

    @property
    def times_out_often(self) -> bool:
        shares = timeout_share(self.calls), timeout_share(self.attempts)
        return max(shares) > TOO_MANY_TIMEOUTS

    def limits(self) -> dict[str, int]:
        """Whole seconds for each setting whose phase has enough samples."""
        limits = {}
        for setting, (phase, multiple, least) in RECIPES.items():
            found = [self.phases[phase]] if phase in self.phases else []
            # A fixed limit must suit the slowest kind of request, however rare it is.
            found += self.first_token_parts if phase == "first_token" else []
            if p99s := [part.quantile(0.99) for part in found if part.count >= FEWEST_SAMPLES]:
                limits[setting] = max(ceil(multiple * max(p99s)), least)
        if "total" in limits:
            waits = limits.get("first_token", 0) + limits.get("idle", 0)
            limits["total"] = max(limits["total"], waits)
        return {setting: min(seconds, LONGEST_LIMIT) for setting, seconds in limits.items()}


def timeout_share(outcomes: dict[str, float], reasons: tuple[str, ...] = TIMEOUT_OUTCOMES) -> float:
    return sum(outcomes.get(reason, 0) for reason in reasons) / (sum(outcomes.values()) or 1)


def read_models(url: str, window: str, timeout: float) -> list[Model]:
    """The models that a Prometheus or a /metrics page knows of: at least one, or a ReadError."""
    as_prometheus = ""
    if not url.partition("?")[0].rstrip("/").endswith("/metrics"):
        try:
            return _models(
                Prometheus(url, window, timeout),
                f"this Prometheus has no model calls from llmtrace in the last {window}; "
                "check that it scrapes the service, or widen --window",
            )
        except WrongReply as error:
            as_prometheus = f"As Prometheus, {error}. "
    try:
        return _models(
            MetricsPage(url, timeout),
            "this page has no model calls from llmtrace; check that it is the service's own page "
            "(port 19464 by default) and that the service has called a model",
        )
    except WrongReply as error:
        raise ReadError(
            f"cannot read metrics at this URL. {as_prometheus}As a page, {error}. Give "
            "Prometheus's root, such as http://localhost:9090, or a URL that ends in /metrics"
        ) from None


def _models(source: Source, complaint_if_none: str) -> list[Model]:
    models: dict[tuple[str, str], Model] = {}

    def model(provider: str, name: str) -> Model:
        return models.setdefault((provider, name), Model(provider, name))

    by_model = ("provider", "model")
    for phase, family in PHASES.items():
        for key, buckets in source.histograms(family.name, *by_model).items():
            model(*key).phases[phase] = buckets
    parts = source.histograms(catalog.FIRST_TOKEN.name, *by_model, "size", "effort")
    for key, buckets in parts.items():
        model(*key[:2]).first_token_parts.append(buckets)
    for key, count in source.totals(catalog.CALLS.name, *by_model, "outcome").items():
        if count:
            model(*key[:2]).calls[key[2]] = count
    for key, count in source.totals(catalog.ATTEMPTS.name, *by_model, "outcome").items():
        if count:
            model(*key[:2]).attempts[key[2]] = count
    if not models:
        raise ReadError(complaint_if_none)
    return [models[key] for key in sorted(models)]


def limits_by_name(models: list[Model]) -> dict[str, dict[str, int]]:
    """Settings know a model by name alone, so one with two providers gets the longer limits."""
    merged: dict[str, dict[str, int]] = defaultdict(dict)
    for model in models:
        limits = merged[model.name]
        for setting, seconds in model.limits().items():
            limits[setting] = max(seconds, limits.get(setting, 0))
    return merged

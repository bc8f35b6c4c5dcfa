"""What `llmtrace tune` prints."""

import re

from rich import box
from rich.console import Console
from rich.table import Column, Table

from llmtrace._cli.tune_figures import (
    FEWEST_SAMPLES,
    PHASES,
    TIMEOUT_OUTCOMES,
    Model,
    limits_by_name,
    timeout_share,
)

ADVICE = {
    "connect_timeout": "check DNS, the proxy, firewalls and NAT ports; connecting does not "
    "depend on the model.",
    "pool_timeout": "calls queue inside the service. Look for streams that are never closed, and "
    "compare llmtrace_in_flight with the client's pool size and max_concurrent.",
    "first_token_timeout": "compare llmtrace_first_token_seconds by size and effort. If only long "
    "prompts are slow, trim or cache them. If all are, check the provider's status and your rate "
    "limits, and add a fallback model.",
    "idle_timeout": "look for a proxy that buffers or drops streams. If the model sends only pings "
    "while it thinks, set heartbeats = true.",
    "total_timeout": "check the output length, max_tokens and reasoning effort, and stream the "
    "call so that a dead one is told from a long one.",
    "budget": "the request's time ran out, so a longer limit changes nothing. See in "
    "llmtrace_stage_seconds where it went.",
}
# These labels stand for many models or none, so no setting can name them.
NOT_NAMES = ("", "other", "unknown")


def print_findings(models: list[Model]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for model in models:
        console.print(_printable(f"{model.name} ({model.provider})"), style="bold")
        console.print(
            f"{sum(model.calls.values()):,.0f} calls, {timeout_share(model.calls):.1%} timed out; "
            f"{sum(model.attempts.values()):,.0f} attempts, "
            f"{timeout_share(model.attempts):.1%} timed out"
        )
        console.print(_phase_table(model))
        if model.times_out_often:
            console.print("More than 1% time out. Before raising a limit:", style="yellow")
            outcomes = model.attempts if timeout_share(model.attempts) else model.calls
            for reason in sorted(TIMEOUT_OUTCOMES, key=lambda reason: -outcomes.get(reason, 0)):
                if share := timeout_share(outcomes, (reason,)):
                    console.print(f"- {reason}, {share:.1%}: {ADVICE[reason]}")
            console.print()


def _phase_table(model: Model) -> Table:
    figures = ("samples", "p50", "p90", "p95", "p99", "timed out")
    table = Table("phase", *(Column(name, justify="right") for name in figures), box=box.SIMPLE)
    for phase in PHASES:
        timed_out = f"{timeout_share(model.attempts, (f'{phase}_timeout',)):.1%}"
        if buckets := model.phases.get(phase):
            waits = [f"{buckets.quantile(share):.2f} s" for share in (0.5, 0.9, 0.95, 0.99)]
            table.add_row(phase, f"{buckets.count:,.0f}", *waits, timed_out)
        else:
            table.add_row(phase, "0", *"----", timed_out)
    return table


def settings_block(models: list[Model]) -> str:
    lines = [
        "# For llmtrace.toml; select it with LLMTRACE_POLICY=tuned. Limits are in seconds.",
        "# Leave out first_token or idle to keep that limit adaptive.",
        "[policies.tuned]",
        'extends = "agent"',
    ]
    troubled = {model.name for model in models if model.times_out_often}
    for name, limits in limits_by_name(models).items():
        lines.append("")
        if name in NOT_NAMES:
            lines.append(f"# {_quoted(name)} is not one model, so it keeps agent's limits.")
        elif not limits:
            lines.append(f"# {_quoted(name)} has under {FEWEST_SAMPLES} samples, too few to tune.")
        else:
            lines.append(f"[policies.tuned.models.{_quoted(_matching_only(name))}]")
            if name in troubled:
                lines.append("# More than 1% time out: find the cause before raising a limit.")
            lines += [f"{setting} = {seconds}" for setting, seconds in limits.items()]
    return "\n".join(lines)


def _matching_only(name: str) -> str:
    """A model's key is also a glob, and a name with a wildcard must not catch other models."""
    return re.sub(r"[*?[]", r"[\g<0>]", name) if "*" in name or "?" in name else name


def _quoted(text: str) -> str:
    return '"' + _printable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _printable(text: str) -> str:
    """Control characters as TOML's escapes, which also keeps them from acting on a terminal."""
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)

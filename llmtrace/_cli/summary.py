"""Tables and waterfalls for the terminal."""

from collections import Counter

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from llmtrace._serve import figures
from llmtrace._serve.figures import duration
from llmtrace._serve.snapshot import Snapshot
from llmtrace._serve.suspects import phases
from llmtrace._sinks.status import Waterfall

_MAIN_PHASES = ("connect", "first token", "idle", "total")
# Pool wait and the reader's time get a column when their mean is worth a look.
_NOTABLE_SECONDS = 0.05
# The glyphs differ too, for a terminal without colour.
_LOOKS = {
    **dict.fromkeys(("queue", "connect"), ("▒", "cyan")),
    "first token": ("░", "blue"),
    **dict.fromkeys(("model", "stream", "reply"), ("█", "blue")),
    **dict.fromkeys(("tool", "retriever", "http"), ("▓", "magenta")),
    "backoff": ("·", "yellow"),
    "stage": ("▓", "white"),
    "unaccounted": ("?", "dim"),
}
_ENCLOSING = ("─", "dim")


def print_phases(snapshot: Snapshot, console: Console | None = None) -> None:
    """Calls, outcomes, retries, tokens and phase times, by model."""
    console = console or Console()
    models = figures.models(snapshot)
    if not models:
        console.print("llmtrace saw no model calls.")
        return
    shown = [
        phase
        for phase in figures.PHASES
        if phase in _MAIN_PHASES
        or any(m.phases[phase].mean >= _NOTABLE_SECONDS for m in models if phase in m.phases)
    ]
    calls = _table("calls", "outcomes", "retries", "tokens")
    for reasons in calls.columns[2:4]:
        reasons.no_wrap = True
    times = _table(*(f"mean {phase}" for phase in shown))
    names = Counter(model.name for model in models)
    for model in models:
        name = _text(model.name if names[model.name] == 1 else f"{model.name} ({model.provider})")
        calls.add_row(
            name,
            f"{model.outcomes.total():,}",
            _counts(model.outcomes),
            _counts(model.retries),
            "\n".join(f"{count:,} {way}" for way, count in model.tokens.items()) or "-",
        )
        times.add_row(name, *(_timing(model.phases.get(phase)) for phase in shown))
    console.print(calls, "", times, sep="\n")
    if any(timing.tail for model in models for timing in model.phases.values()):
        console.print("Percentiles are estimates: the range in which each lies.", style="dim")


def print_waterfall(waterfall: Waterfall, console: Console | None = None) -> None:
    """One request, a row for each step."""
    console = console or Console()
    width = max(10, min(60, console.width - 56))
    rows = Table.grid(
        Column(no_wrap=True, width=26),
        Column(no_wrap=True, width=width),
        Column(no_wrap=True, justify="right", width=7),
        Column(overflow="fold"),
        padding=(0, 1),
    )
    for bar in waterfall.bars:
        is_repeat = bar.attempt > 1 and bar.kind != "backoff"
        label = " " * min(bar.depth, 8) + bar.name + (f" #{bar.attempt}" if is_repeat else "")
        pieces = [(bar.kind, bar.start, bar.seconds), *phases(bar)]
        remarks = [_outcome(bar.outcome)] if bar.outcome != "ok" else []
        remarks += [_text(bar.note, "dim")] if bar.note else []
        track = _track(pieces, waterfall, width)
        rows.add_row(_text(label), track, duration(bar.seconds), Text(" ").join(remarks))
    if waterfall.unaccounted:
        gaps = [("unaccounted", start, seconds) for start, seconds in waterfall.unaccounted]
        total = duration(sum(seconds for _, seconds in waterfall.unaccounted))
        rows.add_row(Text("unaccounted", "dim"), _track(gaps, waterfall, width), total)
    if waterfall.warned_at is not None:
        mark = Text(" " * _column(waterfall.warned_at, waterfall, width) + "▲", "yellow")
        rows.add_row(Text("warning", "yellow"), mark, duration(waterfall.warned_at))
    if waterfall.bars_dropped:
        rows.add_row(Text(f"{waterfall.bars_dropped:,} more steps", "dim"))
    took = duration(waterfall.seconds)
    took += f" of {duration(waterfall.budget)}" if waterfall.budget else ""
    heading = [_text(waterfall.name, "bold"), Text(took), _outcome(waterfall.outcome)]
    heading += [Text(flag, "yellow") for flag in waterfall.flags if flag != "failed"]
    console.print(Text("  ").join(heading))
    console.print(rows)


def _track(pieces: list[tuple[str, float, float]], waterfall: Waterfall, width: int) -> Text:
    cells = [(" ", "")] * width
    for kind, start, seconds in pieces:
        first = _column(start, waterfall, width)
        end = _column(start + seconds, waterfall, width, last=width)
        if kind != "unaccounted" and cells[first][0] == " ":
            end = max(end, first + 1)  # However short, a step shows.
        for column in range(first, end):
            cells[column] = _LOOKS.get(kind, _ENCLOSING)
    return Text.assemble(*cells)


def _column(moment: float, waterfall: Waterfall, width: int, last: int | None = None) -> int:
    column = round(moment / waterfall.seconds * width) if waterfall.seconds > 0 else 0
    return min(max(column, 0), last or width - 1)


def _table(*headers: str) -> Table:
    numbers = (Column(header, justify="right", overflow="fold") for header in headers)
    model = Column("model", overflow="fold")
    return Table(model, *numbers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _text(text: str, style: str = "") -> Text:
    """Someone else's text, with no markup or control sequence taking effect."""
    return Text("".join(char if char.isprintable() else "?" for char in text), style)


def _outcome(outcome: str, prefix: str = "") -> Text:
    return _text(prefix + outcome, "red" if figures.is_failure(outcome) else "")


def _counts(counts: Counter[str]) -> Text:
    lines = [_outcome(outcome, f"{count:,} ") for outcome, count in counts.most_common()]
    return Text("\n").join(lines or [Text("-")])


def _timing(timing: figures.Timing | None) -> Text:
    if timing is None:
        return Text("-")
    return Text.assemble(duration(timing.mean), (f"\n{timing.tail}" if timing.tail else "", "dim"))

"""`llmtrace tune`: recommend limits from the latencies that llmtrace has measured."""

import re
from typing import Annotated, NoReturn

import typer

# Prometheus refuses durations of more than about 290 years.
_WINDOW = re.compile(r"[1-9][0-9]{0,3}[smhdw]")


def tune(
    url: Annotated[str, typer.Argument(help="A Prometheus server, or a service's /metrics page.")],
    window: Annotated[str, typer.Option(help="How far back to look in Prometheus.")] = "24h",
    toml: Annotated[bool, typer.Option("--toml", help="Print only the settings block.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each reply.")] = 30,
) -> None:
    """Print each model's percentiles and timeout shares, and recommended limits."""
    from llmtrace._cli.tune_figures import read_models
    from llmtrace._cli.tune_report import print_findings, settings_block
    from llmtrace._metrics_reader import ReadError

    if not _WINDOW.fullmatch(window):
        _fail("--window must be up to four digits and a unit, such as 30m, 24h or 7d")
    if not 0 < timeout <= 3600:
        _fail("--timeout must be above 0 and at most 3600 seconds")
    try:
        models = read_models(url, window, timeout)
    except ReadError as error:
        _fail(str(error))
    if not toml:
        print_findings(models)
    # Not through rich, which would wrap long lines.
    typer.echo(settings_block(models))


def _fail(message: str) -> NoReturn:
    typer.echo(f"llmtrace tune: {message}", err=True)
    raise typer.Exit(1)

"""`llmtrace check`: is the chain of timeouts sound?"""

from math import inf
from typing import Annotated

import typer
from msgspec import structs

from llmtrace import _settings
from llmtrace._core.chain import Timeouts, problems
from llmtrace._core.validation import Seconds, SettingsError, checked

Layer = Annotated[float | None, typer.Option(help="Seconds, in place of the file's value.")]


def check(
    file: Annotated[
        str | None, typer.Argument(help="Default: LLMTRACE_CONFIG or llmtrace.toml.")
    ] = None,
    client: Layer = None,
    gateway: Layer = None,
    request: Layer = None,
    model: Layer = None,
    tool: Layer = None,
) -> None:
    """Check the settings, and explain a chain of timeouts that is inverted, flat or too tight."""
    given = {"client": client, "gateway": gateway, "request": request, "model": model, "tool": tool}
    try:
        settings = _settings.load(file, from_code={"disabled": False})
        changes = {
            key: checked(f"--{key}", value, Seconds)
            for key, value in given.items()
            if value is not None
        }
    except SettingsError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None
    timeouts = structs.replace(settings.timeouts, **changes)
    if timeouts == Timeouts() and file is None and _settings.default_path() is None:
        typer.echo(
            "error: there is no llmtrace.toml here; name a file, or give --gateway and the rest",
            err=True,
        )
        raise typer.Exit(2)
    for layer, seconds in structs.asdict(timeouts).items():
        typer.echo(f"{layer:<8}{f'{seconds:g} s' if seconds < inf else 'not set'}")
    typer.echo(f"{'policy':<8}{settings.policy}")
    found = problems(timeouts, settings.policies[settings.policy])
    sound = (
        "The settings are valid, and give no timeouts."
        if timeouts == Timeouts()
        else "The chain is sound."
    )
    typer.echo("\n" + ("\n".join(found) or sound))
    raise typer.Exit(1 if found else 0)

"""`llmtrace demo`: real SDKs against a fake provider, with no key and no network."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from llmtrace._cli.run import check_writable

_NEEDED = ("openai", "langchain", "langchain_openai")


def demo(
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the status page here at the end.")
    ] = None,
) -> None:
    """Drive the OpenAI SDK and a LangChain agent through scripted faults, and show what is seen."""
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        typer.echo(
            f"llmtrace: the demo needs the demo extra ({', '.join(missing)} not found). "
            'In a clone of llmtrace, run: pip install ".[demo]"',
            err=True,
        )
        raise typer.Exit(2)
    if report:
        check_writable(report)
    # The user's own settings would change the story, or send it off this machine.
    for name in list(os.environ):
        if name.startswith(
            ("LLMTRACE_", "LANGSMITH_", "LANGCHAIN_", "OPENAI_")
        ) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ["LLMTRACE_CONFIG"] = os.devnull

    from llmtrace._cli.demo_scenes import play
    from llmtrace._serve import page, snapshot

    play()
    if report:
        report.write_text(page.render(snapshot.take()), encoding="utf-8")
        typer.echo(f"The report is in {report}")

"""The `llmtrace` command."""

import typer

from llmtrace._cli.check import check
from llmtrace._cli.demo import demo
from llmtrace._cli.export import export
from llmtrace._cli.run import run
from llmtrace._cli.tune import tune

app = typer.Typer(
    help="See where each LLM call's time goes, and put a limit on it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings={"allow_interspersed_args": False})(run)
for command in (demo, check, tune, export):
    app.command()(command)


def main() -> None:
    app(prog_name="llmtrace")

"""`llmtrace export`: the dashboards, the rules and the configuration that loads them."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer

# Folders of the source tree, and where their files go. A wheel carries them in `_bundle`.
FOLDERS = {"dashboards": "dashboards", "alerts": "alerts", "mixin/deploy": "."}


def export(
    directory: Annotated[Path, typer.Argument(help="Where to write. It is created if need be.")],
    force: Annotated[bool, typer.Option("--force", help="Overwrite files that differ.")] = False,
) -> None:
    """Write Grafana dashboards, Prometheus rules, runbooks and the files that load them."""
    files = {directory / name: content for name, content in _bundled_files().items()}
    try:
        pending = [path for path in files if not path.exists() or path.read_bytes() != files[path]]
        differing = "".join(f"  {path}\n" for path in pending if path.exists())
        if differing and not force:
            _fail(
                f"these files exist with other contents, so nothing was written:\n{differing}"
                "Export to another directory to compare, or overwrite them with --force."
            )
        for path in pending:
            path.parent.mkdir(parents=True, exist_ok=True)
        for path in pending:
            path.write_bytes(files[path])
    except OSError as error:
        _fail(f"cannot write {error.filename or directory}: {error.strerror}")
    for path in files:
        typer.echo(f"{'wrote' if path in pending else 'unchanged':9} {path}")
    typer.echo(
        "\nTo be scraped from another host, container or pod, a service needs"
        " LLMTRACE_LISTEN=0.0.0.0:19464."
    )


def _bundled_files() -> dict[Path, bytes]:
    package = Path(__file__).parent.parent
    root = package / "_bundle" if (package / "_bundle").is_dir() else package.parent
    files = {}
    for source, destination in FOLDERS.items():
        folder = root / source
        if not folder.is_dir():
            _fail(f"this installation lacks {source}/; reinstall llmtrace from its source")
        for path in sorted(folder.rglob("*.*")):
            files[destination / path.relative_to(folder)] = path.read_bytes()
    return files


def _fail(message: str) -> NoReturn:
    typer.echo(f"llmtrace export: {message}", err=True)
    raise typer.Exit(1)

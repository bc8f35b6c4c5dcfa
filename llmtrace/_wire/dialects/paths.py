"""The model's name, for the APIs that put it in the URL."""

from urllib.parse import unquote


def azure_deployment(path: str) -> str:
    """From `/openai/deployments/{name}/...`."""
    _, found, rest = path.partition("/openai/deployments/")
    return unquote(rest.partition("/")[0]) if found else ""


def google_model(path: str) -> tuple[str, str]:
    """The model and the method, from `.../models/{model}:{method}` or a tuned model's like."""
    parent, _, last = path.rpartition("/")
    model, _, method = last.rpartition(":")
    known = parent.endswith(("/models", "/tunedModels", "/endpoints"))
    return unquote(model) if known else "", method


def is_vertex(path: str) -> bool:
    return "/publishers/" in path or "/locations/" in path

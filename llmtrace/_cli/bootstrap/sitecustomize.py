"""`llmtrace run` puts this directory on PYTHONPATH, so that each Python it starts runs this file.

That may be any Python, however old, with or without llmtrace.
"""

import os
import sys


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


def _instrument() -> None:
    # multiprocessing's helper makes no calls, and would keep the port after the program's end.
    if "multiprocessing.resource_tracker import" in " ".join(getattr(sys, "orig_argv", ())):
        return
    if sys.version_info >= (3, 11):  # noqa: UP036
        try:  # noqa: SIM105
            __import__("llmtrace.auto")
        except ImportError:
            pass


try:
    _run_the_hidden_sitecustomize()
finally:
    _instrument()

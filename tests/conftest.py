import gc
import logging
import os
from contextlib import ExitStack

import pytest

import llmtrace
from llmtrace._sinks import store
from llmtrace._sinks.catalog import INTERNAL_ERRORS
from llmtrace.testing import FakeProvider, reset
from tests import clients
from tests.serving import open_lab
from tests.telemetry import Telemetry

for variable in list(os.environ):
    if variable.startswith(("LLMTRACE_", "OTEL_", "LANGSMITH_", "LANGCHAIN_")):
        del os.environ[variable]


@pytest.fixture(autouse=True)
def internal_errors():
    """An error that llmtrace swallowed fails the test, unless the test lists it as expected."""

    def counts():
        return {labels[0]: series.value for labels, series in INTERNAL_ERRORS.series.items()}

    before, expected = counts(), set()
    yield expected
    assert {where for where, count in counts().items() if count > before.get(where, 0)} == expected


@pytest.fixture(autouse=True)
def _short_collections():
    """A full collection over every SDK's imports would be a pause longer than some limits here."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def provider():
    with FakeProvider() as started:
        yield started


@pytest.fixture
def seen(caplog):
    """Instruments the process for one test, and gives what llmtrace reports during it."""
    caplog.set_level(logging.INFO, "llmtrace")
    reset()
    # Each test's provider has a new port, and so its breakers have new names.
    store._label_values["breaker"].clear()
    telemetry = Telemetry(caplog)
    yield telemetry
    llmtrace.instrument(policy="observe")
    llmtrace.uninstrument()


@pytest.fixture
def lab(tmp_path):
    """For programs that run in processes of their own."""
    with open_lab(tmp_path) as opened:
        yield opened


@pytest.fixture
def connect(provider):
    """Makes one of the real clients in `tests.clients`, pointed at the provider."""
    with ExitStack() as stack:
        yield lambda name, **options: clients.connect(stack, name, provider.url, **options)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail the run if a test is skipped")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED

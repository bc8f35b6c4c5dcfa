"""`import llmtrace.auto` and the commands, each in a process of its own."""

import shutil
import socket
import sys
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from llmtrace.testing import FakeProvider, Reply
from tests.serving import samples, total


@pytest.fixture
def collector():
    with FakeProvider(Reply(body=b"", content_type="application/x-protobuf")) as receiver:
        yield receiver


def exported(collector):
    return sorted(
        span.name
        for request in collector.requests
        for resource in ExportTraceServiceRequest.FromString(request.body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    )


def test_the_import_loads_no_client_and_sets_no_provider(lab):
    result = lab.run(
        "-c",
        "import sys, llmtrace.auto; from opentelemetry import trace\n"
        "print(type(trace.get_tracer_provider()).__name__, *sys.modules)",
    )
    provider, *modules = result.stdout.split()
    assert provider == "ProxyTracerProvider"
    assert not {"httpx", "httpx2", "openai", "anthropic", "langchain_core"} & set(modules)


def test_spans_arrive_through_the_otlp_exporter(lab, collector):
    script = "import llmtrace.auto, calls\nwith llmtrace.stage('work'): calls.call(2)"
    lab.run("-c", script, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OTEL_SERVICE_NAME="shop")
    assert exported(collector) == ["chat m", "chat m", "work"]
    assert collector.requests[0].path == "/v1/traces"
    assert b"shop" in collector.requests[0].body


def test_a_provider_that_is_set_later_takes_over(lab, collector):
    script = """
import llmtrace.auto, calls
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
calls.call(model="before")
provider = TracerProvider()
exporter = export.ConsoleSpanExporter(formatter=lambda span: span.name)
provider.add_span_processor(export.SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
calls.call(model="after")
"""
    result = lab.run("-c", script, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)
    assert (result.stdout, exported(collector)) == ("chat after", ["chat before"])


def test_a_forked_child_exports_and_warns(lab, collector):
    script = """
import llmtrace.auto, calls, multiprocessing, threading
def work(name):
    warned = threading.Event()
    with llmtrace.budget(60, name=name, warn_at=0.001, on_warning=lambda budget: warned.set()):
        calls.call(model=name)
        print(name, warned.wait(20), flush=True)
work("parent")
child = multiprocessing.get_context("fork").Process(target=work, args=["child"])
child.start()
child.join()
"""
    result = lab.run("-c", script, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)
    assert result.stdout == "parent True\nchild True\n"
    assert exported(collector) == ["chat child", "chat parent", "child", "parent"]


def test_a_pools_worker_does_not_keep_the_budget_that_it_was_forked_in(lab):
    script = """
import llmtrace, calls, multiprocessing
with llmtrace.budget(0):
    pool = multiprocessing.get_context("fork").Pool(1)
pool.apply(calls.call)
"""
    assert lab.run("-c", script).returncode == 0
    assert lab.provider.request_count == 1


def test_gevent_can_patch_after_the_import(lab):
    pytest.importorskip("gevent")
    lab.provider.script(Reply(fault="stall", keep_alive=0.05))
    script = """
import llmtrace.auto, sys
from gevent import monkey
monkey.patch_all()
# httpcore imports trio if it can, which gevent's select breaks.
sys.modules["trio"] = None
import calls, httpx
with llmtrace.budget(2) as budget:
    try:
        calls.call()
    except httpx.ReadTimeout:
        print(budget.warned)
"""
    assert lab.run("-c", script).stdout == "True\n"


def test_a_dead_collector_and_a_port_in_use_stop_nothing(lab):
    with socket.create_server(("127.0.0.1", lab.port)):
        # The exporter would wait ten minutes for this port, which accepts and never answers.
        result = lab.run(
            "-c",
            "import llmtrace.auto, calls; calls.call(3); print('done')",
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{lab.port}",
            OTEL_EXPORTER_OTLP_TIMEOUT="600",
        )
    assert (result.returncode, result.stdout) == (0, "done\n")


def test_opentelemetry_instrument_loads_it(lab):
    launcher = shutil.which("opentelemetry-instrument", path=Path(sys.executable).parent)
    lab.write(
        "app.py",
        "import calls, prometheus_client as p\ncalls.call()\nprint(p.generate_latest().decode())",
    )
    assert total(lab.run(launcher, sys.executable, "app.py").stdout) == 1


def test_httpx2_under_httpxs_name_is_patched_once(lab):
    pytest.importorskip("httpx2")
    program = lab.puppet("import llmtrace.auto, httpx2; httpx2.alias_httpx()")
    program.do("call(3)")
    assert total(lab.scrape(), "llmtrace_attempts_total") == 3


def test_a_label_keeps_a_hundred_values(lab):
    lab.puppet().do("[call(model=f'm{number}') for number in range(105)]")
    calls = {s.labels["model"]: s.value for s in samples(lab.scrape(), "llmtrace_calls_total")}
    assert (len(calls), calls["other"]) == (101, 5)


def test_one_variable_enforces_a_policy(lab):
    lab.provider.script(Reply(status=500), Reply())
    lab.puppet(LLMTRACE_POLICY="agent").do("call()")
    assert total(lab.scrape(), "llmtrace_retries_total") == 1


def test_a_policy_works_without_the_import_of_auto(lab):
    lab.provider.script(Reply(status=500), Reply())
    lab.run("-c", "import llmtrace, calls\nwith llmtrace.policy('agent'): calls.call()")
    assert lab.provider.request_count == 2


def test_disabled_turns_everything_off_even_with_broken_settings(lab):
    lab.write("llmtrace.toml", "broken")
    script = """
import llmtrace.auto, calls, threading
with llmtrace.budget(0), llmtrace.policy("mine"), llmtrace.stage("work"):
    llmtrace.guard_tool(kind="query")(calls.call)()
print(threading.active_count())
"""
    assert lab.run("-c", script, LLMTRACE_DISABLED="1").stdout == "1\n"
    assert "traceparent" not in lab.provider.requests[0].headers
    assert "llmtrace.toml: not valid TOML" in lab.run("-c", script).stderr


def test_the_demo_tells_its_story(lab):
    pytest.importorskip("langchain_openai")
    result = lab.run(
        "-m", "llmtrace", "demo", "--report", "demo.html", LLMTRACE_POLICY="batch", COLUMNS="160"
    )
    assert result.returncode == 0, result.stderr
    story = [
        "by=sdk",
        "find_order",
        "budget warning",
        "load history",
        "by=llmtrace",
        "now open",
        "now closed",
        "mean first token",
    ]
    assert [part for part in story if part not in result.stdout] == []
    assert "load history" in (lab.path / "demo.html").read_text()


def test_the_demo_says_what_it_needs(lab):
    script = "import sys; sys.modules['openai'] = None; from llmtrace._cli import main; main()"
    result = lab.run("-c", script, "demo")
    assert result.returncode == 2
    assert 'pip install ".[demo]"' in result.stderr

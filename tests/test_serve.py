"""What one process serves on its port and in the application's registry."""

import gzip
import re
import socket
import subprocess
from contextlib import ExitStack

import pytest
from prometheus_client.openmetrics import parser as openmetrics

from tests.serving import get, open_lab, samples, total, try_get
from tests.support import eventually, program

AWKWARD = 'a "quoted"\\ model <b>é</b>'


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with open_lab(tmp_path_factory.mktemp("served")) as lab:
        lab.puppet().do(f"call(3, {AWKWARD!r})")
        yield lab


def test_the_text_format_keeps_a_label_as_it_was(served):
    [sample] = samples(served.scrape(), "llmtrace_calls_total")
    assert (sample.labels["model"], sample.value) == (AWKWARD, 3)
    assert "_created" not in served.scrape()


def test_promtool_accepts_the_metrics(served):
    command = [program("promtool"), "check", "metrics"]
    checked = subprocess.run(command, input=served.scrape(), text=True, capture_output=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_openmetrics_has_exemplars_in_the_right_buckets(served):
    response = get(served.port, Accept="application/openmetrics-text; version=1.0.0")
    assert response.headers["Content-Type"].startswith("application/openmetrics-text")
    families = openmetrics.text_string_to_metric_families(response.body.decode())
    [family] = [family for family in families if family.name == "llmtrace_duration_seconds"]
    with_exemplar = [sample for sample in family.samples if sample.exemplar]
    assert with_exemplar
    for sample in with_exemplar:
        assert re.fullmatch("[0-9a-f]{32}", sample.exemplar.labels["trace_id"])
        assert sample.exemplar.value <= float(sample.labels["le"])


def test_a_scrape_is_compressed_on_request(served):
    assert total(gzip.decompress(get(served.port, Accept_Encoding="gzip").body).decode()) == 3


def test_the_page_may_load_nothing(served):
    response = get(served.port, "/")
    assert response.headers["Content-Type"] == "text/html; charset=utf-8"
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("HEAD", "/", 200), ("GET", "/metrics?x=1", 200), ("GET", "/../x", 404), ("POST", "/", 405)],
)
def test_only_two_paths_can_be_read(served, method, path, status):
    assert get(served.port, path, method).status == status


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost:8000", "LOCALHOST", "127.0.0.1", "[::1]:1")),
        *((host, 403) for host in ("site.example", "127.0.0.1.site.example", "[", "")),
    ],
)
def test_the_page_is_refused_under_a_foreign_name(served, host, status):
    assert get(served.port, "/", Host=host).status == status
    assert get(served.port, Host=host).status == 200


def test_idle_and_garbled_clients_keep_no_scrape_out(served):
    with ExitStack() as stack:
        for start in [b"GET /met"] * 50 + [b"\x00\xff\r\n\r\n", b"GET /" + b"x" * 70_000]:
            client = stack.enter_context(socket.create_connection(("127.0.0.1", served.port)))
            client.sendall(start)
        assert total(get(served.port).body.decode()) == 3
    assert served.log == ""


@pytest.mark.parametrize(("setting", "status"), [("", 404), ("on", 200)])
def test_off_loopback_the_page_needs_a_setting(lab, setting, status):
    lab.puppet(LLMTRACE_LISTEN=f"0.0.0.0:{lab.port}", LLMTRACE_STATUS=setting).do("call()")
    assert total(lab.scrape()) == 1
    assert get(lab.port, "/", Host="pod.example").status == status


def test_off_opens_no_port(lab):
    lab.puppet(LLMTRACE_LISTEN="off").do("call()")
    assert try_get(lab.port) is None


def test_starting_again_adds_no_thread(lab):
    puppet = lab.puppet("import time")
    eventually(lambda: puppet.do("len(sys._current_frames())") != "1")
    threads = puppet.do("len(sys._current_frames())")
    puppet.do(f"llmtrace._serve.start(('127.0.0.1', {lab.port}), False), time.sleep(0.2)")
    assert (puppet.do("len(sys._current_frames())"), lab.log) == (threads, "")


def test_the_import_leaves_the_serving_libraries_and_the_environment_alone(lab):
    script = """if True:
        import os, sys
        before = dict(os.environ)
        import llmtrace.auto
        assert before == os.environ
        print({"prometheus_client", "jinja2", "http.server"} & sys.modules.keys())
    """
    assert lab.run("-c", script).stdout == "set()\n"


@pytest.mark.parametrize("first", ["import prometheus_client", ""])
def test_the_default_registry_has_the_metrics_once_while_instrumented(lab, first):
    script = f"""if True:
        {first}
        import llmtrace
        from calls import call
        llmtrace.instrument()
        llmtrace.instrument()
        call()
        from prometheus_client import generate_latest
        for step in (llmtrace.uninstrument, llmtrace.instrument, int):
            print(generate_latest().count(b"\\nllmtrace_calls_total"))
            step()
    """
    assert lab.run("-c", script).stdout.split() == ["1", "0", "1"]
    assert lab.files == []


def test_a_given_registry_is_used_in_place_of_the_default(lab):
    script = """if True:
        import llmtrace
        from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
        from calls import call
        own = CollectorRegistry()
        llmtrace.instrument(registry=own)
        call()
        for registry in (own, own.restricted_registry(["llmtrace_calls_total"]), REGISTRY):
            print(generate_latest(registry).count(b"\\nllmtrace_calls_total"))
    """
    assert lab.run("-c", script).stdout.split() == ["1", "1", "0"]

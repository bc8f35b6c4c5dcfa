"""Every panel's query, on a real Prometheus that scrapes a real service under scripted faults."""

import json
import math
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml

from llmtrace._cli.export import export
from tests import scripted_service as service
from tests.support import eventually, free_port, program

pytest.importorskip("openai")

ROOT = Path(__file__).parent.parent
BOARDS = [json.loads(path.read_text()) for path in sorted(ROOT.glob("dashboards/*.json"))]
PANELS = {p["title"]: p for board in BOARDS for p in board["panels"] if p["type"] != "row"}


def fill_in(text, seconds, chosen):
    """What Grafana does to a query, with steps of a second where it would have a minute."""
    for name, value in {
        "$__interval_ms": "1000",
        "$__interval": "1s",
        "$__rate_interval": "10s",
        "$__range": f"{seconds}s",
    }.items():
        text = text.replace(name, value)

    def as_regex(match):
        value = chosen.get(match[1])
        return ".*" if value is None else re.sub(r"[\\^$*+?.()|[\]{}/]", r"\\\g<0>", value)

    return re.sub(r"\$\{(\w+):regex\}", as_regex, text)


class Prometheus:
    def __init__(self, client):
        self.client = client
        self.start = self.end = 0

    def api(self, path, **params):
        response = self.client.get(f"/api/v1/{path}", params=params)
        assert response.status_code == 200, response.text
        return response.json()["data"]

    def wait_for_scrape(self):
        """Returns a whole second by which a scrape that began after this call is stored."""
        query = f"timestamp(llmtrace_info) > {math.ceil(time.time())}"

        def scraped():
            with suppress(httpx.TransportError):
                if self.client.get("/-/ready").is_success:
                    return self.api("query", query=query)["result"]
            return None

        return math.ceil(float(eventually(scraped, timeout=60)[0]["value"][1]))

    def ask(self, path, expression, **chosen):
        query = fill_in(expression, self.end - self.start, chosen)
        return self.api(path, query=query, start=self.start, end=self.end, time=self.end, step=1)

    def lines(self, target, **chosen):
        """Each line's values without NaN, by its legend."""
        path = "query" if target["instant"] else "query_range"
        lines = {}
        for line in self.ask(path, target["expr"], **chosen)["result"]:
            labels = line["metric"]
            legend = re.sub(
                r"\{\{(\w+)\}\}", lambda m, of=labels: of.get(m[1], ""), target["legendFormat"]
            )
            legend = " ".join(legend.replace(labels.get("provider", ""), "", 1).split())
            points = line.get("values") or [line["value"]]
            if values := [float(value) for _, value in points if value != "NaN"]:
                assert legend not in lines, "two lines have the same legend"
                lines[legend] = values
        return lines

    def panel(self, title, **chosen):
        targets = PANELS[title]["targets"]
        return {k: v for target in targets for k, v in self.lines(target, **chosen).items()}

    def stat(self, title, **chosen):
        [[value]] = self.panel(title, **chosen).values()
        return value

    def events(self, title):
        """A per-minute panel's bars, added up."""
        return {legend: sum(values) / 60 for legend, values in self.panel(title).items()}


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def prometheus(tmp_path):
    """Prometheus with the exported configuration, after two rounds of the service's script."""
    export(tmp_path)
    target, address = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    config_file = tmp_path / "prometheus.yml"
    config = yaml.safe_load(config_file.read_text())
    config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
    config["global"]["scrape_interval"] = "1s"
    del config["rule_files"]  # the dashboards must work without them
    config_file.write_text(yaml.safe_dump(config))
    command = [
        program("prometheus"),
        f"--config.file={config_file}",
        f"--storage.tsdb.path={tmp_path / 'data'}",
        f"--web.listen-address={address}",
        "--enable-feature=exemplar-storage",
    ]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "LLMTRACE_"))}
    with ExitStack() as stack:
        stack.enter_context(running(command))
        application = stack.enter_context(
            running(
                [sys.executable, "-m", service.__name__],
                cwd=ROOT,
                env=environment | {"LLMTRACE_LISTEN": target},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )
        client = httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=30)
        server = Prometheus(stack.enter_context(client))
        server.start = server.wait_for_scrape()
        server.wait_for_scrape()  # a process's first step is not counted in full
        for _ in range(2):  # the first makes each series appear, and the second makes it grow
            print(file=application.stdin, flush=True)
            assert application.stdout.readline() == "played\n"
            server.end = server.wait_for_scrape()
        yield server


# One test, so that under xdist only one worker pays for the servers.
def test_the_dashboards_show_what_was_scripted(prometheus):
    check_every_query_returns_data(prometheus)
    check_exemplars(prometheus)
    check_variables(prometheus)
    check_overview(prometheus)
    check_resilience(prometheus)
    check_budgets(prometheus)


def check_every_query_returns_data(prometheus):
    empty = [
        (title, target["legendFormat"])
        for title, panel in PANELS.items()
        for target in panel["targets"]
        if not prometheus.lines(target)
    ]
    assert empty == []


def check_exemplars(prometheus):
    targets = [t for panel in PANELS.values() for t in panel["targets"] if t.get("exemplar")]
    assert len(targets) >= 10
    for target in targets:
        found = prometheus.ask("query_exemplars", target["expr"])
        trace_ids = [each["labels"]["trace_id"] for line in found for each in line["exemplars"]]
        assert trace_ids, target["expr"]
        assert all(re.fullmatch("[0-9a-f]{32}", trace_id) for trace_id in trace_ids)


def check_variables(prometheus):
    menus = {}
    for variable in (v for b in BOARDS for v in b["templating"]["list"] if v["type"] == "query"):
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        match = {"match[]": fill_in(selector, 0, {})}
        menus[label] = prometheus.api(f"label/{label}/values", **match)
    assert menus["job"] == ["llmtrace"]
    assert menus["policy"] == ["agent", "observe"]
    assert menus["budget"] == ["chat"]
    assert service.ODD_MODEL in menus["model"]
    assert prometheus.stat("Calls", model=service.ODD_MODEL) == 2
    assert prometheus.stat("Calls", provider=menus["provider"][0], policy="agent") == 30
    assert prometheus.stat("Calls", job="another") == 0


def check_overview(prometheus):
    assert prometheus.stat("Calls") == 48
    assert prometheus.stat("Failed") == pytest.approx(30 / 48)
    assert prometheus.stat("Timed out") == pytest.approx(2 / 48)
    assert prometheus.stat("Output tokens", model="steady") == 42
    assert prometheus.stat("llmtrace errors") == 0
    assert prometheus.events("Errors by cause") == {
        "network": 2,
        "provider": 14,  # 10 of these came as one first burst
        "request rejected": 6,
        "own limits": 12,
        "unknown": 2,
        "tool": 2,
    }
    # The scripted 0.5 s is a lower bound; a busy machine adds to it.
    assert 0.5 < min(prometheus.panel("First token")["p50 steady"]) < 1.5
    assert {"p99 small", "p99 medium"} < set(prometheus.panel("First token by prompt size"))


def check_resilience(prometheus):
    assert prometheus.stat("Retries") == 8
    assert prometheus.stat("Retry success") == 0.75
    assert prometheus.stat("Refused by a breaker") == 10
    assert prometheus.events("Timeouts by phase") == {"first_token_timeout": 2, "idle_timeout": 2}
    assert prometheus.events("Timeouts that reached the caller") == {"idle_timeout": 2}
    assert set(prometheus.panel("Retry rate by reason")) == {
        f"{reason} (llmtrace)"
        for reason in ("first_token_timeout", "rate_limited", "server_error", "disconnected")
    }
    states = {k.rpartition("/")[2]: v[-1] for k, v in prometheus.panel("Breaker timeline").items()}
    assert (states["down"], states["flaky"], states["steady (shadow)"]) == (2, 0, 0)
    assert prometheus.panel("Adaptive limit against latency")["limit steady small"][-1] == 15


def check_budgets(prometheus):
    assert prometheus.stat("Budgets") == 4
    assert prometheus.stat("Exceeded") == 0.5
    assert prometheus.stat("Warned") == 0.5
    assert prometheus.events("Model calls stopped by a budget") == {"stuck": 2}
    assert 0.3 < min(prometheus.panel("Stage duration")["p50 stage load history"]) < 1
    assert 0.1 < max(prometheus.panel("Unaccounted time")["p99 chat"]) < 1

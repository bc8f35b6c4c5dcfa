"""`llmtrace export`."""

import json
import subprocess
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

from llmtrace._cli.export import export
from tests.support import program

ROOT = Path(__file__).parent.parent


def run(*arguments):
    app = typer.Typer()
    app.command()(export)
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.fixture
def exported(tmp_path):
    directory = tmp_path / "new" / "monitoring files"
    result = run(directory)
    assert result.exit_code == 0, result.output
    return directory


def load(path):
    return yaml.safe_load(path.read_text())


def test_it_writes_everything_that_prometheus_grafana_and_kubernetes_need(exported):
    assert {str(path.relative_to(exported)) for path in exported.rglob("*.*")} == {
        "alerts/rules.yml",
        "alerts/runbooks.md",
        "dashboards/budgets.json",
        "dashboards/overview.json",
        "dashboards/resilience.json",
        "grafana/dashboards/llmtrace.yml",
        "grafana/datasources/llmtrace.yml",
        "kubernetes/podmonitor.yml",
        "kubernetes/prometheusrule.yml",
        "prometheus.yml",
    }
    overview = "dashboards/overview.json"
    assert json.loads((exported / overview).read_text())["uid"] == "llmtrace-overview"


def test_prometheus_accepts_the_config_and_finds_the_rules(exported):
    command = [program("promtool"), "check", "config", exported / "prometheus.yml"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "1 rule files found" in output


def test_kubernetes_gets_the_same_rules(exported):
    resource = load(exported / "kubernetes/prometheusrule.yml")
    assert resource["kind"] == "PrometheusRule"
    assert resource["spec"] == load(exported / "alerts/rules.yml")


def test_grafana_and_the_pod_monitor_agree_with_the_scrape_interval(exported):
    interval = load(exported / "prometheus.yml")["global"]["scrape_interval"]
    [endpoint] = load(exported / "kubernetes/podmonitor.yml")["spec"]["podMetricsEndpoints"]
    [source] = load(exported / "grafana/datasources/llmtrace.yml")["datasources"]
    assert endpoint["interval"] == source["jsonData"]["timeInterval"] == interval


def test_a_second_export_changes_nothing(exported):
    result = run(exported)
    assert result.exit_code == 0
    assert "wrote" not in result.stdout
    assert "LLMTRACE_LISTEN=0.0.0.0:19464" in result.stdout


def test_an_edited_file_stops_the_whole_export(exported):
    (exported / "prometheus.yml").write_text("mine")
    (exported / "alerts/rules.yml").unlink()
    result = run(exported)
    assert result.exit_code == 1
    assert str(exported / "prometheus.yml") in result.output
    assert "--force" in result.output
    assert (exported / "prometheus.yml").read_text() == "mine"
    assert not (exported / "alerts/rules.yml").exists()


def test_force_overwrites_our_files_and_leaves_others(exported):
    (exported / "alerts/rules.yml").write_text("edited")
    (exported / "alerts/mine.yml").write_text("mine")
    assert run(exported, "--force").exit_code == 0
    assert (exported / "alerts/rules.yml").read_text() == (ROOT / "alerts/rules.yml").read_text()
    assert (exported / "alerts/mine.yml").read_text() == "mine"


@pytest.mark.parametrize("obstacle", ["out", "out/kubernetes"])
def test_a_file_in_a_folders_place_is_a_clear_error(tmp_path, obstacle):
    path = tmp_path / obstacle
    path.parent.mkdir(exist_ok=True)
    path.write_text("mine")
    result = run(tmp_path / "out", "--force")
    assert result.exit_code == 1
    assert f"cannot write {path}" in result.output
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]

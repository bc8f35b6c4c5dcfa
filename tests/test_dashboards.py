"""The committed dashboards, without a server. `test_dashboards_live.py` runs their queries."""

import json
import re
import subprocess
from collections import Counter
from itertools import combinations, product
from pathlib import Path

import pytest

from tests.support import program

# The SDK urges its v2 format, but classic JSON loads in more versions of Grafana.
pytestmark = pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
units = pytest.importorskip("grafana_foundation_sdk.models.units")

from mixin import dashboards, overview, promql  # noqa: E402

ROOT = Path(__file__).parent.parent
FILES = sorted(ROOT.glob("dashboards/*.json"))
BOARDS = {path.stem: json.loads(path.read_text()) for path in FILES}
PANELS = [p for board in BOARDS.values() for p in board["panels"] if p["type"] != "row"]
NPM_PACKAGES = ("@grafana/schema@12.4.11", "typescript@5")
SCHEMA = "@grafana/schema/dist/esm/raw/composable"
SCHEMA_MODULES = {
    "stat": "stat/panelcfg/x/StatPanelCfg_types.gen",
    "timeseries": "timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen",
    "heatmap": "heatmap/panelcfg/x/HeatmapPanelCfg_types.gen",
    "state-timeline": "statetimeline/panelcfg/x/StateTimelinePanelCfg_types.gen",
}

each_board = pytest.mark.parametrize("board", BOARDS.values(), ids=list(BOARDS))


def test_the_committed_dashboards_are_the_generators_output():
    committed = {f"dashboards/{p.name}": p.read_text() for p in (ROOT / "dashboards").iterdir()}
    assert committed == dashboards.files(), "run `python -m mixin`"


def test_each_panel_has_a_description_a_known_unit_and_the_chosen_data_source():
    known_units = {value for name, value in vars(units).items() if name[0].isupper()}
    for panel in PANELS:
        assert panel["description"]
        assert panel["datasource"]["uid"] == "${datasource}"
        assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"]) > 0
        if panel["type"] in ("stat", "timeseries"):
            assert panel["fieldConfig"]["defaults"]["unit"] in known_units


@each_board
def test_panels_have_their_own_id_and_their_own_place(board):
    assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])
    cells = [
        set(product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"])))
        for at in (panel["gridPos"] for panel in board["panels"])
    ]
    assert not any(one & other for one, other in combinations(cells, 2))


@each_board
def test_variables_are_declared_used_and_escaped(board):
    declared = {variable["name"] for variable in board["templating"]["list"]}
    assert declared >= {"datasource", "job", "provider", "model", "policy"}
    text = " ".join(t["expr"] for panel in board["panels"] for t in panel.get("targets", ()))
    escaped = r"=~`\$\{(\w+):regex\}`"
    assert set(re.findall(escaped, text)) == declared - {"datasource"}
    assert not re.search(r"\$(?!__)", re.sub(escaped, "", text))
    assert not re.search(r"llmtrace_\w+\b(?!\{job=~)", text), "a selector ignores the job"
    assert ":llmtrace_" not in text, "a panel depends on a recording rule"


def test_each_error_has_exactly_one_cause():
    outcomes = Counter(outcome for cause in overview.CAUSES.values() for outcome in cause)
    assert outcomes == Counter(promql.FAILURES | promql.REJECTIONS)


def test_the_runbooks_name_panels_that_exist():
    named = set(re.findall(r"(?<!\*)\*([\w ]+)\*", (ROOT / "alerts/runbooks.md").read_text()))
    assert named - {panel["title"] for panel in PANELS} == {"italics"}


@pytest.fixture(scope="module")
def node_project():
    folder = ROOT / "build/grafana-schema"
    marker = folder / "installed"
    if not marker.exists() or marker.read_text() != str(NPM_PACKAGES):
        folder.mkdir(parents=True, exist_ok=True)
        options = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
        command = [program("npm"), "install", "--prefix", folder, *options, *NPM_PACKAGES]
        subprocess.run(command, check=True)
        marker.write_text(str(NPM_PACKAGES))
    return folder


def typescript(boards):
    """Each dashboard, and each panel's options, as a literal of Grafana's type for it."""
    yield 'import type { Dashboard } from "@grafana/schema";'
    # JSON has plain strings where the types have enums.
    yield """type Json<T> = T extends string ? `${T}`
        : T extends object ? { [K in keyof T]: Json<T[K]> } : T;"""
    for n, board in enumerate(boards):
        yield f"const board{n}: Json<Dashboard> = {json.dumps(board, indent=1)};"
        for panel in board["panels"]:
            if panel["type"] == "row":
                continue
            module = f'import("{SCHEMA}/{SCHEMA_MODULES[panel["type"]]}")'
            parts = {"Options": panel["options"]}
            if custom := panel.get("fieldConfig", {}).get("defaults", {}).get("custom"):
                parts["FieldConfig"] = custom
            for kind, value in parts.items():
                name = f"{kind}{n}_{panel['id']}"
                yield f"const {name}: Json<{module}.{kind}> = {json.dumps(value)};"


def test_the_json_fits_grafanas_types_and_a_misspelt_copy_does_not(node_project):
    text = json.dumps(BOARDS["overview"])
    misspelt = text.replace('"repeatDirection"', '"repeatDirektion"', 1)
    misspelt = misspelt.replace('"graphMode"', '"grafMode"', 1).replace('"bars"', '"barz"', 1)
    (node_project / "good.ts").write_text("\n".join(typescript(BOARDS.values())))
    (node_project / "bad.ts").write_text("\n".join(typescript([json.loads(misspelt)])))
    options = "--noEmit --strict --skipLibCheck --module esnext --target es2022"
    command = [program("node"), "node_modules/typescript/bin/tsc", *options.split()]
    command += ["--moduleResolution", "bundler", "good.ts", "bad.ts"]
    errors = subprocess.run(command, cwd=node_project, capture_output=True, text=True).stdout
    assert "good.ts" not in errors
    assert all(word in errors for word in ("repeatDirektion", "grafMode", "barz")), errors

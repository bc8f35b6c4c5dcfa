"""Every Python and TOML example in the README and docs runs, and every link leads somewhere."""

import re
from pathlib import Path

import pytest

from llmtrace._settings import load

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
        )
    ]


@pytest.mark.parametrize("code", examples("python"))
def test_a_python_example_runs(code, lab):
    for package in ("openai", "langchain_openai", "fastapi", "flask", "redis"):
        pytest.importorskip(package)
    result = lab.run("-c", code, OPENAI_BASE_URL=f"{lab.provider.url}/v1", OPENAI_API_KEY="unused")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("text", examples("toml"))
def test_a_settings_example_loads(text, tmp_path):
    (tmp_path / "example.toml").write_text(text)
    assert load(str(tmp_path / "example.toml")) != load()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]

"""Regenerate the committed dashboards and rules."""

from pathlib import Path

from mixin import dashboards, rules

for name, text in (dashboards.files() | rules.files()).items():
    (Path(__file__).parent.parent / name).write_text(text, encoding="utf-8")
    print(name)

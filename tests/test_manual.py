"""The manual's Python examples run, and its links lead somewhere. The crate `fbgemm` tests its Rust examples."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("README.md"), *ROOT.glob("CHANGELOG.md"), *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
# One that does not start with its imports is a fragment.
EXAMPLES = [
    pytest.param(code, id=page.stem)
    for page in PAGES
    if page != TUTORIAL
    for code in re.findall(r"(?s)```python\n(import .*?)```", page.read_text())
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code):
    exec(code, {})


def test_the_tutorial_runs_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", TUTORIAL.read_text())), {})
    assert (tmp_path / "small.safetensors").exists()


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"

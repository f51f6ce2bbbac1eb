"""The manual's commands and programs, run as written."""

import re
import runpy

import pytest

from calibmon.settings import FIELDS
from support import ROOT, cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/python.md"])
def test_the_examples_run(client, page):
    runpy.run_path(ROOT / "examples/tutorial/prepare.py")
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert len(blocks) >= 3
    for language, code in blocks:
        if language == "python":
            exec(code, {})
            continue
        for line in code.splitlines():
            command, _, status = line.partition("  # exits with ")
            outcome = cli(command.removeprefix("calibmon "), as_json=False)
            assert outcome.status == int(status[:1] or 0), outcome.output + outcome.errors


def test_every_setting_is_listed():
    listed = re.findall(
        r"^\| `(\w+)` \|.*\|.*\|.*\|$", (ROOT / "docs/settings.md").read_text(), re.MULTILINE
    )
    assert listed == list(FIELDS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r'(?:\]\(|src=")([^)"#]+)', page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

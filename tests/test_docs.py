"""Tests that the tutorial's commands print the documented output, and that every documentation link resolves."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from testkit.tools import REPOSITORY_ROOT, get_llvm_directory, run

PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])
OUTPUT_SEPARATOR = "\x1e"


def parse_console_steps(page):
    """Return each command in the console blocks of `page`, with the output that is shown for it."""
    blocks = "".join(re.findall(r"(?ms)^```console\n(.*?)^```", page.read_text()))
    return [step.partition("\n")[::2] for step in re.split(r"(?m)^\$ ", blocks)[1:]]


@pytest.mark.usefixtures("checked_outputs")
def test_tutorial_commands_print_the_documented_output(tmp_path):
    steps, directory = parse_console_steps(REPOSITORY_ROOT / "docs/tutorial.md"), tmp_path / "tutorial"
    assert len(steps) > 10
    run(sys.executable, "-m", "examples.tutorial.prepare", directory, cwd=REPOSITORY_ROOT)
    script = "".join(f"{command}\nprintf {shlex.quote(OUTPUT_SEPARATOR)}\n" for command, _ in steps)
    search_path = os.pathsep.join([str(Path(sys.executable).parent), str(get_llvm_directory()), os.environ["PATH"]])
    result = run("bash", "-ec", f"exec 2>&1\n{script}", cwd=directory, env={**os.environ, "PATH": search_path})
    for (command, expected), actual in zip(steps, result.stdout.split(OUTPUT_SEPARATOR)[:-1], strict=True):
        assert re.fullmatch(".*".join(map(re.escape, expected.split("…"))), actual), f"$ {command}\n{actual}"


def read_without_code_blocks(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def list_local_links(page):
    return [target for target in re.findall(r"\]\(([^)]+)\)", read_without_code_blocks(page)) if "://" not in target]


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", read_without_code_blocks(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_local_links_resolve(page):
    for link in list_local_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


@pytest.mark.quick
def test_the_readme_links_to_every_page():
    linked_pages = {
        REPOSITORY_ROOT / link.partition("#")[0] for link in list_local_links(REPOSITORY_ROOT / "README.md")
    }
    assert set(REPOSITORY_ROOT.glob("docs/*.md")) <= linked_pages

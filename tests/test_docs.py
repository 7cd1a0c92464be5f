"""Runs the Python blocks of README.md and docs/*.md, in one namespace a page, and checks what the pages refer to.

A block that cannot run here is only parsed. Mark it with `<!-- needs: torch -->` or `<!-- needs: gpu -->`
on the line before its fence. The torch blocks run wherever torch is installed, and FAD_DOCS_HAVE=gpu runs the others.
"""

import importlib.util
import os
import pathlib
import re
import sys
import textwrap
import types

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HAVE = os.environ.get("FAD_DOCS_HAVE", "").split(",") + ["torch"] * bool(importlib.util.find_spec("torch"))
BLOCK = re.compile(
    r"(?:<!-- needs: (?P<needs>[^\n]+?) -->\s*)?^ *```(?P<language>[^\n]*)\n(?P<code>.*?)^ *```", re.M | re.S
)


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return BLOCK.sub("", read(page))


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def run(page, namespace):
    text = read(page)
    for block in BLOCK.finditer(text):
        if block["language"] != "python":
            continue
        padding = "\n" * text.count("\n", 0, block.start("code"))  # so that errors give the page's own lines
        code = compile(padding + textwrap.dedent(block["code"]), str(page), "exec")
        if block["needs"] is None or block["needs"] in HAVE:
            exec(code, namespace)


@each([page for page in PAGES if "```python" in read(page)])
@pytest.mark.filterwarnings("error::fad.PerformanceWarning")  # readers copy these blocks
def test_page(page, tmp_path, monkeypatch):
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)  # dataclasses and pickle look a class's module up
    monkeypatch.chdir(tmp_path)
    run(page, vars(module))


def test_only_marked_blocks_are_left_out(tmp_path):
    page, namespace = tmp_path / "page.md", {}
    blocks = ["x = [1]", "x.append(2)", "x.append(3)"]
    page.write_text(
        "```python\n{}\n```\n<!-- needs: luck -->\n```python\n{}\n```\n```python\n{}\n```\n".format(*blocks)
    )
    run(page, namespace)
    assert namespace["x"] == [1, 3]


@each(PAGES)
def test_no_block_escapes_by_its_fence_or_its_mark(page):
    assert not re.search(r"```|~~~|<!-- needs", prose(page))
    for block in BLOCK.finditer(read(page)):
        assert block["language"] in ("python", "sh", "console", "text")
        assert block["needs"] in (None, "torch", "gpu")
        assert block["language"] == "python" or "import fad" not in block["code"]


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each(PAGES)
def test_links_resolve(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file)


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {file for file, _ in links(PAGES[0])}


@each(PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    """A path starts at the repository's root or at the package's."""
    for path in re.findall(r"\b\w+/[\w/*]+\.py\b", read(page)):
        assert [*ROOT.glob(path), *ROOT.glob(f"fad/{path}")], path

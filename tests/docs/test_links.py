"""Each link from one page to another, and each path of the checkout that a page names."""

import re

import pytest

from doc_pages import DOCS

ROOT = DOCS.parent
MANUAL = sorted(DOCS.glob("*.md"))
PAGES = [*MANUAL, *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    def works(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not works(link)] == []


@each_page
def test_paths_exist(page):
    paths = re.findall(r"(?<![\w/])(?:docs|samples|scripts|src|tests)/[\w/.-]*\w", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in MANUAL} - set(links(ROOT / "README.md")) == set()


def test_the_pages_that_the_code_names_exist():
    files = [path for path in ROOT.glob("src/**/*") if path.suffix in (".h", ".cpp", ".json", ".py")]
    named = {name for path in files for name in re.findall(r"docs/([\w-]+\.md)", path.read_text())}
    assert named and named - {page.name for page in MANUAL} == set()

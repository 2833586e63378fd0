"""The manual's Python runs, its C++ is quoted truly, and its tables are the committed data's."""

import re
import sys

import pytest

from support import ROOT, run, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def squeezed(code):
    return " ".join(code.split())


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if snippets(page, "python")],
    ids=lambda page: page.name,
)
def test_python_snippets_run(page):
    code = "\n".join([*snippets(page, "python"), "print('reached the end')"])
    assert run_python(code).endswith("reached the end\n")


def test_cpp_snippets_are_quotations():
    files = [path for top in ("include", "kernel", "examples") for path in (ROOT / top).rglob("*")]
    sources = " ".join(
        squeezed(path.read_text()) for path in files if path.suffix in (".h", ".cu", ".cpp")
    )
    quoted = [squeezed(snippet) for page in PAGES for snippet in snippets(page, "cpp")]
    assert quoted and [snippet for snippet in quoted if snippet not in sources] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_performance_page_is_up_to_date():
    assert "up to date" in run(sys.executable, ROOT / "benchmarks/report.py", "--check")

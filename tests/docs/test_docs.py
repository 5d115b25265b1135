"""The docs' snippets run, their links lead somewhere, and their generated parts are current."""

import functools
import os
import re
import subprocess
from pathlib import Path

import make_api
import pytest
import update_docs
from markdown_it import MarkdownIt
from support.processes import run_forked

ROOT = update_docs.ROOT
PAGES = sorted(
    page
    for folder in (".", "docs", "benchmarks", "examples")
    for page in (ROOT / folder).glob("*.md")
)
# The developers' pages show fragments of the sources.
FOR_DEVELOPERS = ("architecture.md", "developing.md", "kernels.md", "CHANGELOG.md")
# A snippet runs on the CPU, as the only process of a torchrun job.
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
}


def name_of(page):
    return str(page.relative_to(ROOT))


@functools.cache
def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def snippets(language):
    return [
        pytest.param(token.content, id=f"{name_of(page)}:{token.map[0] + 1}")
        for page in PAGES
        if page.name not in FOR_DEVELOPERS
        for token in tokens_of(page)
        if token.type == "fence" and token.info == language
    ]


@pytest.mark.parametrize("code", snippets("python"))
def test_python_snippet_runs_by_itself(code, tmp_path):
    """Each gets a process of its own, since some change the backend or the import system."""
    result = run_forked("-c", code, cwd=tmp_path, **ENVIRONMENT)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("code", snippets("c"))
def test_c_snippet_compiles_and_runs_if_the_library_is_built(code, tmp_path):
    source, program = tmp_path / "snippet.c", tmp_path / "snippet"
    source.write_text(code)
    command = ["cc", "-std=c99", "-Wall", "-Werror", f"-I{ROOT / 'csrc' / 'capi'}", source]
    if library := os.environ.get("SSM_CUDA_C_LIBRARY"):
        folder = Path(library).resolve().parent
        subprocess.run([*command, library, f"-Wl,-rpath,{folder}", "-o", program], check=True)
        assert subprocess.check_output([program], text=True) == "0.849 1.131\n"
    else:
        subprocess.run([*command, "-fsyntax-only"], check=True)


def anchors_of(page):
    """GitHub keeps a heading's letters, digits, hyphens and underscores."""
    tokens = tokens_of(page)
    headings = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}


def links_of(page):
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    links = [
        t.attrs.get("href") or t.attrs["src"] for t in inline if t.type in ("link_open", "image")
    ]
    return [link for link in links if "://" not in link]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_anchors_exist(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        destination = page.parent / path if path else page
        return not destination.exists() or (anchor and anchor not in anchors_of(destination))

    assert list(filter(is_broken, links_of(page))) == []


def test_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links_of(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_api_reference_is_current():
    assert make_api.PAGE.read_text("utf-8") == make_api.page(), "run python docs/make_api.py"


@pytest.mark.parametrize("page", update_docs.pages(), ids=name_of)
def test_tables_match_the_results_files(page):
    text = page.read_text("utf-8")
    assert text == update_docs.updated(text), "run python benchmarks/update_docs.py"


def test_every_generated_part_is_on_a_page():
    text = "".join(page.read_text("utf-8") for page in update_docs.pages())
    assert {found[2] for found in update_docs.GENERATED.finditer(text)} == set(update_docs.PARTS)


def test_a_page_does_not_mix_hardware():
    with pytest.raises(SystemExit, match="would mix results"):
        update_docs.setup(update_docs.CHUNK, update_docs.ON_CPU)

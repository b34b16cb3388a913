"""Every `python` and `sh` block of a page runs, in order, in a folder of its own."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from builders import ROOT, run_cli

import shardify

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def examples_of(page):
    found = BLOCK.findall(page.read_text())
    return [(kind, code) for skip, kind, code in found if kind in ("python", "sh") and not skip]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    write_atlas = runpy.run_path(str(ROOT / "tools" / "atlas.py"))["write_atlas"]
    write_atlas(folder / "atlas.h5ad", 2_000, classes=12, genes=3_000, depth=800)
    shardify.convert(folder / "atlas.h5ad", folder / "out", val=0.1, test=0.1, quiet=True)
    return folder


def run_shell(code):
    """Plain `shardify` commands run in this process, which saves seconds on each."""
    lines = [line for line in code.replace("\\\n", " ").splitlines() if line.strip()]
    if all(re.match(r"shardify [^|<>$;&`]*$", line) for line in lines):
        for line in lines:
            words = shlex.split(line, comments=True)[1:]
            ran = run_cli(*words)
            assert not ran.status, f"{line}\n{ran.out}{ran.err}"
        return
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", code],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert not done.returncode, f"{code}\n{done.stdout}{done.stderr}"


@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
@pytest.mark.parametrize("page", [p for p in PAGES if examples_of(p)], ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page, template, tmp_path, monkeypatch, request):
    examples, folder = examples_of(page), tmp_path / "page"
    shutil.copytree(template, folder)
    for name in ("examples", "tools"):
        (folder / name).symlink_to(ROOT / name)
    if any(re.search(r"(?<![\w/])data/(h5ad|genes|ontology|other)/", code) for _, code in examples):
        (folder / "data").symlink_to(request.getfixturevalue("shared_data"))
    if re.match(r"shardify atlas.h5ad out/", examples[0][1]):
        shutil.rmtree(folder / "out")
    monkeypatch.chdir(folder)
    names = {"__name__": "__main__"}
    for kind, code in examples:
        if kind == "sh":
            run_shell(code)
        else:
            exec(compile(code, str(page), "exec"), names)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.+)$", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in shardify.__all__ if not re.search(rf"`{name}\b", page)] == []

"""The manual's examples run and print what it shows, and its links lead somewhere. `manual.py` has the rules."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import manual
import pytest
from manual import FENCED, PAGES, ROOT, blocks

BENCHMARKS = ROOT / "docs" / "benchmarks.md"
WITH_CODE = [page for page in PAGES if {"python", "sh"} & {block.language for block in blocks(page)}]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """What a reader has after the README's first command: examples/ and data/."""
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "examples", folder / "examples")
    subprocess.run([sys.executable, "examples/make_data.py"], cwd=folder, check=True)
    return folder


def follow(page, folder):
    """In a process of its own, since a page may patch a framework or set its seeds."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "LMD_CACHE_DIR": str(folder / "cache"), "COLUMNS": "120"}
    return subprocess.run(
        [sys.executable, manual.__file__, page],
        cwd=folder / "work",
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=900,
    )


@pytest.mark.parametrize("page", [page for page in WITH_CODE if page != BENCHMARKS], ids=name_of)
def test_examples(page, clone, tmp_path):
    shutil.copytree(clone, tmp_path / "work")
    done = follow(page, tmp_path)
    if done.returncode:
        pytest.fail(done.stdout, pytrace=False)


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("```python\nx = 12\n```\n```python\nprint(x, 'of', 30)\n```\n\n```text\n12\n  ... 30\n```\n", True),
        ("```python\nprint(12)\n```\n\n```text\n1\n```\n", False),
        ("```python\nlmdl.encode\n```\n", False),
        ("```python\n# Needs a GPU.\n1 / 0\n```\n", True),
        ("```python\n# Needs a GPU.\n1 /\n```\n", False),
        ("```yaml\n# a.yaml\nb: 1\n```\n```sh\ntail -1 a.yaml\n```\n```text\nb: 1\n```\n", True),
        ("```sh\npython -m pip install . && false\n```\n", False),
        ("```sh\nlm-dataloader info absent.lmd\n```\n", False),
    ],
)
def test_a_wrong_page_fails(text, passes, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "page.md").write_text(text)
    done = follow(tmp_path / "page.md", tmp_path)
    assert (done.returncode == 0) == passes, done.stdout


def test_the_benchmarks_commands_parse():
    """They take half an hour, so `--help` stops them once their other arguments are read."""
    commands = [line for block in blocks(BENCHMARKS) if block.language == "sh" for line in manual.commands(block.code)]
    assert commands
    for command in commands:
        _, *arguments = shlex.split(command, comments=True)
        subprocess.run([sys.executable, *arguments, "--help"], cwd=ROOT, check=True)


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=name_of)
def test_links(page):
    broken = []
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]*))?\)", re.sub(r"`[^`]*`", "", prose(page))):
        file = page.parent / target if target else page
        if not file.exists() or (anchor and anchor not in anchors(file)):
            broken.append(f"{target}#{anchor}")
    assert not broken


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_code_escapes_under_another_language(page):
    assert not {block.language for block in blocks(page)} & {"", "py", "pycon", "bash", "shell", "console"}


def test_the_guides_are_short():
    guides = (ROOT / "docs" / "guides").glob("*.md")
    assert sum(len(page.read_text("utf-8").split()) for page in guides) < 9000


def test_each_page_is_in_the_sites_menu():
    listed = re.findall(r"^ +- (?:.*: )?(\S+\.md)$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.MULTILINE)
    assert not {page.relative_to(ROOT / "docs").as_posix() for page in PAGES[1:]} - set(listed)


def test_the_page_of_commands_is_current():
    maker = runpy.run_path(str(ROOT / "docs" / "make_commands.py"))
    assert maker["PAGE"].read_text("utf-8") == maker["page"](), "Run `python docs/make_commands.py`."

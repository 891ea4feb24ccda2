"""The manual's examples run, its signatures are the real ones, and its links lead somewhere."""

import ast
import inspect
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from texts import ROOT, prose, write_jsonl

import lm_dataloader as lmdl
from lm_dataloader.cli.main import main
from lm_dataloader.storage.compression import zstd

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}
# Examples that need a server, a GPU, images, a framework or another tool's files have tests of their own.
RUNNABLE = ["README.md", "index.md", "encoding.md", "mixing.md", "on-the-fly.md", "loading.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.DOTALL | re.MULTILINE)


def is_signature(code):
    return re.match(r"[A-Z]\w+\(.*\*,", code, re.DOTALL) is not None


@pytest.fixture
def workplace(tmp_path, monkeypatch, trained):
    """The files that the examples name. A folder called `gpt2` stands in for the Hub's tokenizer."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(trained["gpt"], "gpt2")
    shutil.copy(trained["sp_unigram"], "tok.model")
    texts = [prose(9, seed) for seed in range(6000)]
    Path("tamil.txt").write_text("\n".join(texts[:40]), "utf-8")
    Path("crawl").mkdir()
    Path("crawl/0.jsonl.zst").write_bytes(zstd.compress(write_jsonl(Path("all.jsonl"), texts).read_bytes()))
    for name in ("web/0", "code", "a", "b"):
        lmdl.encode("all.jsonl", name, tokenizer="gpt2")
    corpus = lmdl.encode("all.jsonl", "web", tokenizer="gpt2")
    names = dict.fromkeys(("web", "code", "math"), lmdl.LMDataset(corpus, 2048))
    return names | {"corpus": corpus, "validation": corpus, "model": stand_in_model}


def stand_in_model(input_ids, **_):
    return SimpleNamespace(loss=torch.ones(()), logits=torch.zeros(1).expand(*input_ids.shape, 2048))


@pytest.mark.parametrize("page", RUNNABLE)
def test_python_examples(page, workplace, hub):
    if page == "index.md":
        hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    examples, names = [code for code in blocks(page, "python") if not is_signature(code)], {"lmdl": lmdl, **workplace}
    assert examples
    for code in examples:
        exec(code.replace('"cuda"', '"cpu"'), names)


@pytest.mark.parametrize("page", ["README.md", "encoding.md", "on-the-fly.md"])
def test_commands(page, workplace):
    commands = re.findall(r"lm-dataloader ([^#&\n]*)", "".join(blocks(page, "sh")))
    assert commands
    assert [main(shlex.split(command)) for command in commands] == [0] * len(commands)


def test_signatures():
    shown = [code for page in PAGES for code in blocks(page, "python") if is_signature(code)]
    assert len(shown) >= 4
    for code in shown:
        function = ast.parse(f"def {code.strip()}: ...").body[0]
        real = inspect.signature(getattr(lmdl, function.name)).parameters
        for argument, default in zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True):
            assert default is None or real[argument.arg].default == eval(ast.unparse(default)), argument.arg


def test_links_and_names():
    for path in PAGES.values():
        for target, heading in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", path.read_text("utf-8")):
            file = path.parent / target if target else path
            assert file.exists(), f"{path.name} links to {target}"
            if heading:
                titles = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    assert all(f"`{name}`" in PAGES["interface.md"].read_text("utf-8") for name in lmdl.__all__)

"""Raw text to a store, beside the other tools."""

import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from .harness import Result, best_of

PEERS = {
    "datatrove": "datatrove",
    "datasets": "datasets.map",
    "gigatoken": "one gigatoken call",
    "loop": "a loop on tokenizers 1",
    "library": "its own library",
}


def measure(
    name: str,
    tokenizer: str,
    eod: int,
    files: list[Path],
    scratch: Path,
    repeats: int = 1,
    *,
    first_on_path: Path | None = None,
    cache: Path | None = None,
) -> dict:
    """The best of some runs. Each begins with an empty cache, unless it is given one."""
    runs, path = [], os.pathsep.join(filter(None, [first_on_path and str(first_on_path), os.environ.get("PYTHONPATH")]))
    for _ in range(repeats):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            command = [sys.executable, "-m", "benchmarks.encoders", name, tokenizer, str(eod), folder, *files]
            settings = {"PYTHONPATH": path, "LMD_CACHE_DIR": str(cache or Path(folder, "cache"))}
            done = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
            if done.returncode:
                raise RuntimeError(f"{name} failed:\n{done.stderr[-2000:]}")
            runs.append(json.loads(done.stdout.splitlines()[-1]))
    return min(runs, key=lambda run: run["seconds"])


def compare(job: str, tokenizer: str, eod: int, peers: list[str], files: list[Path], scratch: Path) -> Result:
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    slow = peers == ["library"]
    ours = measure("ours", tokenizer, eod, files, scratch, 2 if slow else 3)
    theirs = {
        name: measure(name, tokenizer, eod, files, scratch, 3 if name == "gigatoken" else 1 + slow) for name in peers
    }
    if {run["ids"] for run in theirs.values()} - {None} != {ours["ids"]}:
        raise RuntimeError(f"{job}: our ids are not the reference's.")
    note = f"ids equal; {ours['peak_mb']:,.0f} MB of memory"
    if "gigatoken" in theirs:
        note += f" (gigatoken: {theirs['gigatoken']['peak_mb']:,.0f})"
    speeds = {PEERS[name]: megabytes / run["seconds"] for name, run in theirs.items()}
    return Result(f"Encode {megabytes:,.0f} MB, {job}", "MB/s", megabytes / ours["seconds"], speeds, note)


def llama3(scratch: Path) -> str:
    """Llama 3's tokenizer.json, made from the ranks that Meta ships in `llama-models`."""
    from tokenizers.processors import TemplateProcessing
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = Path(find_spec("llama_models").submodule_search_locations[0], "llama3", "tokenizer.model")
    specials = ["<|begin_of_text|>", "<|end_of_text|>", *(f"<|reserved_special_token_{n}|>" for n in range(254))]
    tokenizer = TikTokenConverter(vocab_file=str(ranks), extra_special_tokens=specials).converted()
    tokenizer.post_processor = TemplateProcessing(f"{specials[0]} $A", special_tokens=[(specials[0], 128_000)])
    tokenizer.save(path := str(scratch / "llama3.json"), pretty=False)
    return path


def random_words(path: Path, megabytes: int) -> Path:
    """The worst case for a cache of words."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(megabytes // 10):
            rows = rng.integers(ord("a"), ord("z") + 1, (2500, 4000), np.uint8)
            rows[rng.random(rows.shape, np.float32) < 0.11] = ord(" ")
            rows[:, :9], rows[:, -3:] = list(b'{"text":"'), list(b'"}\n')
            file.write(rows.tobytes())
    return path


def code_and_chinese(files: list[Path], gpt2: str, scratch: Path) -> list[Result]:
    """Each alone, since neither is cut into words as prose is."""
    han, kana, chinese = re.compile("[\u4e00-\u9fff]"), re.compile("[\u3040-\u30ff]"), scratch / "chinese.jsonl"
    with chinese.open("wb") as out:
        for file in files:
            with file.open("rb") as lines:
                for line in lines:
                    text = json.loads(line)["text"]
                    if len(han.findall(text)) > len(text) / 10 and not kana.search(text):
                        out.write(line)
    alone = {"code": [file for file in files if file.stem == "code"], "Chinese": [chinese]}
    return [
        compare(f"GPT-2, {kind}", gpt2, 50_256, ["datasets", "gigatoken"], chosen, scratch)
        for kind, chosen in alone.items()
        if any(file.stat().st_size for file in chosen)
    ]


def run(corpora: list[Path], scratch: Path) -> list[Result]:
    files = [file.absolute() for file in corpora if file.suffix == ".jsonl"]
    sample = scratch / "sample.jsonl"
    with sample.open("wb") as out:
        for file in files:
            with file.open("rb") as lines:
                out.writelines(islice(lines, 0, None, 8))

    def hub(name: str, file: str = "tokenizer.json") -> str:
        return hf_hub_download(name, file)

    gpt2, llama, everyone = hub("openai-community/gpt2"), llama3(scratch), ["datatrove", "datasets", "gigatoken"]
    results = [
        compare("GPT-2", gpt2, 50_256, everyone, files, scratch),
        *code_and_chinese(files, gpt2, scratch),
        compare("Llama 3", llama, 128_001, everyone, files, scratch),
        compare("DistilBERT", hub("distilbert/distilbert-base-uncased"), 102, ["datasets"], files, scratch),
        compare("SmolLM2", hub("HuggingFaceTB/SmolLM2-135M-Instruct"), 2, ["datasets"], files, scratch),
        compare("T5, tokenizer.json", hub("google-t5/t5-small"), 1, ["library"], [sample], scratch),
        compare("T5, spiece.model", hub("google-t5/t5-small", "spiece.model"), 1, ["library"], [sample], scratch),
    ]
    for megabytes in (100, 1000):
        words = random_words(scratch / "words.jsonl", megabytes)
        peak = measure("ours", llama, 128_001, [words], scratch)["peak_mb"]
        results.append(Result(f"Peak memory, {megabytes:,} MB of words that never repeat, Llama 3", "MB", peak))
    command = [Path(sys.executable).with_name("lm-dataloader"), "--help"]
    return [*results, Result("`lm-dataloader --help`", "s", best_of(lambda: subprocess.check_output(command)))]

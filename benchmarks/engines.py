"""`encode` beside the quickest that a few lines can do: a loop on `tokenizers` 1, and one call of gigatoken."""

import os
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from .encoding import PEERS, llama3, measure
from .harness import Result

_HUB = {
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 2),
    "DistilBERT": ("distilbert/distilbert-base-uncased", 102),
    "T5": ("google-t5/t5-small", 1),
    "XLM-R": ("FacebookAI/xlm-roberta-base", 2),
}


def release_1(scratch: Path) -> Path:
    """A folder of its own for `tokenizers` 1, which transformers cannot live with."""
    if folder := os.environ.get("LMD_TOKENIZERS_1"):
        return Path(folder)
    folder = scratch / "tokenizers-1"
    install = ["pip", "install", "-q", "--no-deps", "--target", folder, "tokenizers>=1,<2"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    return folder


def evenly(files: list[Path], megabytes: int, path: Path) -> Path:
    """About so much of the files' lines, taken evenly. Files that are too small are repeated."""
    share, due = megabytes * 1e6 / sum(file.stat().st_size for file in files), 0.0
    with path.open("wb") as out:
        while share > 0:
            for file in files:
                with file.open("rb") as lines:
                    for line in lines:
                        if (due := due + min(share, 1)) >= 1:
                            due -= 1
                            out.write(line)
            share -= 1
    return path


def rows(
    name: str, tokenizer: str, eod: int, peers: list[str], file: Path, release: Path, repeats: int
) -> list[Result]:
    """A first run probes the tokenizer, and later ones find the verdicts in the cache."""
    scratch, megabytes = file.parent, file.stat().st_size / 1e6
    theirs = {peer: measure(peer, tokenizer, eod, [file], scratch, repeats, first_on_path=release) for peer in peers}
    speeds = {PEERS[peer]: megabytes / run["seconds"] for peer, run in theirs.items()}
    results = []
    for label, folder in {"tokenizers 1": release, "tokenizers as installed": None}.items():
        cache = scratch / f"cache-{name}-{file.stem}-{label}"
        for state, count in {"first run": 1, "cached verdicts": repeats}.items():
            ours = measure("ours", tokenizer, eod, [file], scratch, count, first_on_path=folder, cache=cache)
            is_equal = "loop" in theirs and ours["ids"] == theirs["loop"]["ids"]
            if folder and "loop" in theirs and not is_equal:
                raise RuntimeError(f"{name}: our ids are not the reference's.")
            job = f"Encode {megabytes:,.0f} MB, {name}, {label}, {state}"
            results.append(Result(job, "MB/s", megabytes / ours["seconds"], speeds, "ids equal" * is_equal))
    return results


def run(corpora: list[Path], scratch: Path) -> list[Result]:
    files = [file for file in corpora if file.suffix == ".jsonl"]
    release, gpt2 = release_1(scratch), hf_hub_download("openai-community/gpt2", "tokenizer.json")
    small = evenly(files, 100, scratch / "small.jsonl")
    results = rows("GPT-2", gpt2, 50_256, ["loop", "gigatoken"], small, release, 2)
    results += rows("Llama 3", llama3(scratch), 128_001, ["loop", "gigatoken"], small, release, 1)
    for name, (repository, eod) in _HUB.items():
        results += rows(name, hf_hub_download(repository, "tokenizer.json"), eod, ["loop"], small, release, 1)
    return results + rows(
        "GPT-2", gpt2, 50_256, ["gigatoken"], evenly(files, 1000, scratch / "large.jsonl"), release, 1
    )

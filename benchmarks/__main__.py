"""Runs lm_dataloader beside its peers on a corpus, and prints Markdown tables."""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from .harness import table

TOPICS = [
    "encoding",
    "engines",
    "inputs",
    "cores",
    "loading",
    "reads",
    "balance",
    "streaming",
    "lanes",
    "tables",
    "chats",
    "pairs",
    "objectives_mlm",
    "images",
    "remote",
    "cluster",
    "inspecting",
    "auditing",
    "scaling",
    "columns",
    "recipes",
    "ranks",
    "objectives_fim",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("corpora", nargs="+", type=Path, help="JSON Lines files with a 'text' key, and one .txt file")
parser.add_argument("--only", nargs="+", choices=TOPICS, default=TOPICS)
args = parser.parse_args()

if len(args.only) > 1:
    for topic in args.only:  # Each in a new process, so that none inherits another's threads or memory.
        subprocess.run([sys.executable, "-m", "benchmarks", *args.corpora, "--only", topic], check=True)
else:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LMD_CACHE_DIR"] = str(Path(scratch, "cache"))
        results = import_module(f".{args.only[0]}", __package__).run(args.corpora, Path(scratch))
    print(f"\n## {args.only[0].capitalize()}\n\n{table(results)}", flush=True)

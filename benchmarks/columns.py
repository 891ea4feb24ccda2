"""`encode` with three columns, beside `encode` with none."""

import json
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import lm_dataloader as lmdl

from .harness import Result, best_of

COLUMNS = ["quality", "url", "meta.domain"]
DOCUMENTS = 50_000


def scored_files(corpus: Path, scratch: Path) -> tuple[dict[str, Path], list[dict]]:
    """The corpus's texts with a number, a unique string and a nested category, in each format."""
    with corpus.open(encoding="utf-8") as file:
        texts = [text for line in islice(file, DOCUMENTS) if (text := json.loads(line)["text"])]
    scores = np.random.default_rng(0).random(len(texts)).tolist()
    rows = [
        {"text": text, "quality": score, "url": f"https://example.org/{number}", "meta": {"domain": f"d{number % 100}"}}
        for number, (text, score) in enumerate(zip(texts, scores, strict=True))
    ]
    files = {"JSON Lines": scratch / "scored.jsonl", "Parquet": scratch / "scored.parquet"}
    files["JSON Lines"].write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    pq.write_table(pa.Table.from_pylist(rows), files["Parquet"], row_group_size=2000)
    return files, rows


def run(corpora: list[Path], scratch: Path) -> list[Result]:
    files, rows = scored_files(corpora[0], scratch)
    megabytes = sum(len(row["text"].encode()) for row in rows) / 1e6
    results = []
    for name, path in files.items():
        encode = partial(lmdl.encode, path, scratch / "scored.lmd", tokenizer="gpt2", overwrite=True, progress=False)
        if encode(columns=COLUMNS).column("quality").tolist() != [row["quality"] for row in rows]:
            raise RuntimeError(f"{name}: the column is not the records'.")
        without, kept = best_of(encode), best_of(partial(encode, columns=COLUMNS))
        job, note = f"Encode {megabytes:,.0f} MB with three columns, {name}", f"{without / kept:.2f} of the speed"
        results.append(Result(job, "MB/s", megabytes / kept, {"without columns": megabytes / without}, note))
    return results

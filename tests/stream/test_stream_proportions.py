"""A stream gives each source its share of the corpus in every tenth of an epoch."""

import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
import zipfile
from itertools import islice

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from servers import FileServer

import lm_dataloader as lmdl

LENGTH = 1023
PACKERS = {
    "gz": lambda data: gzip.compress(data, 1),
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
}


def texts(marker, count, noise=300):
    """Each is one row, and starts with `marker`. Less `noise` compresses better."""
    rng = random.Random(f"{marker}{count}")
    return [(marker + rng.randbytes(noise).hex()).ljust(LENGTH, ".") for _ in range(count)]


def write(path, documents):
    name, table = path.name, pa.table({"text": documents})
    if name.endswith(".parquet"):
        return pq.write_table(table, path, row_group_size=2500)
    if name.endswith(".arrow"):
        with pa.ipc.new_stream(path, table.schema) as writer:
            return writer.write_table(table, max_chunksize=100)
    if name.endswith(".zip"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            return archive.writestr("a.jsonl", "".join(f'{{"text": "{text}"}}\n' for text in documents))
    if ".tar" in name:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for number, text in enumerate(documents):
                member = tarfile.TarInfo(f"{number}.txt")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        data = buffer.getvalue()
    elif ".csv" in name:
        data = "\n".join(["text", *documents]).encode()
    elif name.endswith(".json"):
        data = json.dumps([{"text": text} for text in documents], indent=1).encode()
    else:
        data = "".join(f'{{"text": "{text}"}}\n' for text in documents).encode()
    return path.write_bytes(PACKERS.get(path.suffix[1:], bytes)(data))


def stream_of(source, **options):
    return lmdl.LMStream(source, LENGTH, tokenizer="bytes", mode="pad", pool_bytes=2**18, workers=1, **options)


def markers(stream):
    return np.concatenate([batch["input_ids"][:, 0] for batch in lmdl.Loader(stream, 100, tensors="np")])


def shares_by_tenth(found, marker):
    return [float((tenth == ord(marker)).mean()) for tenth in np.array_split(found, 10)]


@pytest.mark.parametrize(
    ("large", "small"),
    [
        ("jsonl.gz", "jsonl.gz"),
        ("jsonl", "jsonl"),
        ("jsonl.zst", "jsonl"),
        ("jsonl", "jsonl.bz2"),
        ("parquet", "jsonl.xz"),
        ("csv.gz", "parquet"),
        ("json", "tar.gz"),
        ("jsonl.gz", "arrow"),
        ("zip", "jsonl"),
    ],
)
def test_a_small_file_keeps_its_share(tmp_path, large, small):
    write(tmp_path / f"a.{large}", texts("A", 9000))
    write(tmp_path / f"b.{small}", texts("B", 1000, noise=20))
    found = markers(stream_of(tmp_path))
    assert len(found) == 10_000
    assert shares_by_tenth(found, "B") == pytest.approx([0.1] * 10, abs=0.025)


def test_remote_files_keep_their_shares(tmp_path):
    sizes = {"a.jsonl.gz": 6000, "b.jsonl": 1000, "c.parquet": 3000}
    for name, count in sizes.items():
        write(tmp_path / name, texts(name[0], count))
    with FileServer(tmp_path) as server:
        found = markers(stream_of([f"{server.url}/{name}" for name in sizes]))
    for name, count in sizes.items():
        assert shares_by_tenth(found, name[0]) == pytest.approx([count / 10_000] * 10, abs=0.025)


def test_a_few_huge_files_among_a_thousand_with_few_open(tmp_path):
    for marker, count in {"A": 5000, "B": 2000, "C": 1000}.items():
        write(tmp_path / f"{marker}.jsonl.gz", texts(marker, count))
    for number in range(1000):
        write(tmp_path / f"{number}.jsonl.{'gz' if number % 2 else 'zst'}", texts(f"s{number}", 2, noise=30))
    found, most_open = [], 0
    for batch in lmdl.Loader(stream_of(tmp_path), 100, tensors="np"):
        found += batch["input_ids"][:, 0].tolist()
        most_open = max(most_open, sum(str(tmp_path) in file.path for file in psutil.Process().open_files()))
    assert len(found) == 10_000 and 3 <= most_open <= 20
    for marker, share in {"A": 0.5, "B": 0.2, "C": 0.1, "s": 0.2}.items():
        assert shares_by_tenth(np.array(found), marker) == pytest.approx([share] * 10, abs=0.03)


def test_the_largest_books_do_not_come_first(tmp_path):
    for number in range(200):
        (tmp_path / f"{number}.txt").write_text("L" * 20_000 if number < 10 else "s" * 5000)
    rows = np.array([row[0] for row in lmdl.LMStream(tmp_path, 999, tokenizer="bytes", pool_bytes=1)])
    assert (rows[: len(rows) // 4] == ord("L")).sum() < 0.7 * (rows == ord("L")).sum()


def test_the_order_survives_chunk_sizes_workers_and_a_resume(tmp_path, chunk_bytes):
    for number, suffix in enumerate(["jsonl.gz", "jsonl.zst", "jsonl", "parquet", "tar.gz", "arrow", "csv.xz", "json"]):
        write(tmp_path / f"{number}.{suffix}", texts(str(number), 150 * (8 - number)))

    def loader(workers):
        stream = lmdl.LMStream(tmp_path, LENGTH, tokenizer="bytes", pool_bytes=2**18, workers=workers)
        return lmdl.Loader(stream, 100, tensors="np")

    def rows(batches):
        return [batch["input_ids"].tobytes() for batch in batches]

    unbroken, stopped, resumed = rows(loader(1)), loader(1), loader(3)
    chunk_bytes(30_011)
    found = rows(islice(stopped, 23))
    chunk_bytes(2**22)
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert found + rows(resumed) == unbroken


@pytest.mark.parametrize("suffix", ["jsonl.gz", "jsonl.zst", "tar.gz", "zip", "parquet", "arrow"])
def test_a_truncated_file_is_reported(tmp_path, suffix):
    write(path := tmp_path / f"a.{suffix}", texts("A", 300))
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(lmdl.DataError, match="truncated"):
        markers(stream_of(path))


def test_one_stream_twice_in_a_blend_gives_no_twins(tmp_path):
    write(tmp_path / "a.jsonl", texts("A", 1000))
    blend = lmdl.BlendableDataset([stream_of(tmp_path), stream_of(tmp_path)], [0.5, 0.5])
    batch = next(iter(lmdl.Loader(blend, 20, tensors="np")))
    assert len(np.unique(batch["input_ids"], axis=0)) > 17

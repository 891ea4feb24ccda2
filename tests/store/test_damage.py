"""A damaged file or state gives a DataError or the same result: never other tokens, or another exception.

Each target is some bytes, and a check of any other bytes in their place. A coverage-guided fuzzer can run them too.
"""

import gzip
import json
import random
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import test_other_formats as formats
import version_1
from inputs import origins
from stores import documents_of, tokens_of
from texts import prose, write_jsonl

import lm_dataloader as lmdl
from lm_dataloader.cerebras.read import read_config
from lm_dataloader.encoding.decoding import own_decoder

CONFIG = Path(__file__).parents[2] / "examples" / "pretraining.yaml"
ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**70, 0.5, "", "x", "../x", [], [[]], [1, 2], {}, {"a": 1}]
ODD_BYTES = [b"\xff" * 8, b"\0" * 8, b"\xff\xff\xff\x7f", b"[" * 2000, b"!!int ", b"!!bool ", b"*input", b"<<: ", b"\n"]


def file_target(path, read):
    want = read()

    def check(data):
        path.unlink()  # An earlier copy may still be mapped.
        path.write_bytes(data)
        with suppress(lmdl.DataError):
            assert read() == want

    return path.read_bytes(), check


def store_file(name, folder):
    """Damage that leaves origins or a vocabulary readable is for `verify` to find."""
    path = shutil.copytree(version_1.STORE, folder / "a.lmd")

    def read():
        store = lmdl.open_corpus(path)
        sources, places = store.origins(np.arange(len(store)))
        assert all(isinstance(sources[number], str) for number in places["source"])
        assert isinstance(own_decoder(store).text(store[0].tolist()), str)
        weights = store.read_weights(np.array([0]), np.array([store.num_tokens]))
        return documents_of(store), weights.tolist(), store.tokenizer

    return file_target(path / name, read)


def foreign_file(write, name, folder):
    """With no checksum, a boundary may move unseen. The tokens must still be all there, in order."""
    source, options = write(folder)

    def read():
        corpus = lmdl.open_corpus(folder / source, **options)
        return tokens_of(corpus), [token for document in documents_of(corpus) for token in document]

    return file_target(folder / name, read)


def megatron(folder):
    for suffix in (".bin", ".idx"):
        shutil.copy(formats.STORES / f"megatron_int32_sentences{suffix}", folder / f"a{suffix}")
    return "a", {}


def numpy_header(folder):
    whole, check = foreign_file(formats.numpy_array, "a.npy", folder)
    return whole[:128], lambda header: check(header[:128].ljust(128) + whole[128:])


def state_target(state, resume):
    want = resume(state)

    def check(data):
        try:
            damaged = json.loads(data)
        except (ValueError, RecursionError):  # Reading the checkpoint is the user's part.
            return
        with suppress(lmdl.DataError):
            assert resume(damaged) == want

    return json.dumps(state).encode(), check


def loader_state(name, folder):
    return state_target(version_1.saved(f"{name}.state"), partial(version_1.next_rows, version_1.RUNS[name](folder)))


def record_stream_state(folder):
    (folder / "a.jsonl").write_text("".join(f'{{"n": {number}}}\n' for number in range(30)))

    def stream():
        records = lmdl.load_dataset("json", data_files=str(folder / "a.jsonl"), split="train", streaming=True)
        return records.shuffle(seed=1, buffer_size=8)

    def resume(state):
        (records := stream()).load_state_dict(state)
        return list(records)

    next(iter(begun := stream()))
    return state_target(begun.state_dict(), resume)


def config(folder):
    path = Path(shutil.copy(CONFIG, folder))
    return file_target(path, lambda: bool(read_config(path, "train_input")))  # Many changes are other good configs.


STORE_FILES = ["dset.idx", "meta.json", "sources.json", "origins.bin", "tokenizer.json"]
TARGETS = {
    **{name: partial(store_file, name) for name in STORE_FILES},
    "megatron": partial(foreign_file, megatron, "a.idx"),
    "fairseq": partial(foreign_file, formats.fairseq, "a.idx"),
    "legacy_fairseq": partial(foreign_file, formats.legacy_fairseq, "a.idx"),
    "legacy_neox": partial(foreign_file, formats.legacy_neox, "a.idx"),
    "datatrove": partial(foreign_file, formats.datatrove, "a.ds.index"),
    "datatrove_metadata": partial(foreign_file, formats.datatrove, "a.ds.metadata"),
    "olmo": partial(foreign_file, formats.olmo, "part-0.csv.gz"),
    "numpy": numpy_header,
    **{f"{name}_state": partial(loader_state, name) for name in version_1.RUNS},
    "record_stream_state": record_stream_state,
    "config": config,
}


def with_odd_value(value, rng):
    """JSON data with one of its values replaced or removed."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    if rng.random() < 0.2:
        del value[key]
    else:
        value[key] = with_odd_value(value[key], rng)
    return value


def damaged(data, rng):
    if data[:1] in b"{[" and rng.random() < 0.5:
        return json.dumps(with_odd_value(json.loads(data), rng)).encode()
    at, odd = rng.randrange(len(data)), rng.choice(ODD_BYTES)
    flipped = data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    overwritten, inserted = data[:at] + odd + data[at + len(odd) :], data[:at] + odd + data[at:]
    return rng.choice([flipped, flipped, flipped, overwritten, inserted, data[:at]])


@pytest.mark.parametrize("name", TARGETS)
def test_damage_is_refused_or_harmless(name, tmp_path):
    (data, check), rng = TARGETS[name](tmp_path), random.Random(name)
    for _ in range(200):
        check(damaged(data, rng))


def raw_count(source):
    corpus = lmdl.open_corpus(source, tokenizer="bytes")
    return corpus.index, (documents_of(corpus), origins(corpus), corpus.counts)


def cached_store(source):
    if not (packed := source.with_suffix(".jsonl.gz")).exists():
        packed.write_bytes(gzip.compress(source.read_bytes()))
    corpus = lmdl.open_corpus(packed, tokenizer="bytes")
    return corpus.path, documents_of(corpus)


def converted_table(source):
    table = lmdl.load_dataset("json", data_files=str(source), split="train")
    return table._data.paths[0].parent, list(table)


def cut_short(data, rng):
    """Half the time where an array of 64-bit numbers, or an Arrow file, would still be aligned."""
    return data[: rng.randrange(0, len(data), rng.choice([1, 8]))]


RAW_FILES = ["summary.json", "units.bin", "offsets.bin", "documents.bin", "tokens.bin"]
# Each reader gives its folder in the cache, and what it read.
CACHE_FILES = [
    *((raw_count, name, harm) for name in RAW_FILES for harm in (cut_short, damaged)),
    (cached_store, "dset.bin", cut_short),
    (cached_store, "dset.idx", damaged),
    (cached_store, "meta.json", damaged),
    (converted_table, "0-00000.arrow", cut_short),
    (converted_table, "0-00000.arrow", damaged),
    (converted_table, "splits.json", damaged),
]


@pytest.mark.parametrize(("read", "name", "harm"), CACHE_FILES)
def test_a_damaged_cache_is_made_again_or_named(tmp_path, short_is_long, read, name, harm):
    source = write_jsonl(tmp_path / "a.jsonl", [*(f"row {number:02}" for number in range(20)), "", prose(14_000)])
    (folder, want), rng = read(source), random.Random(name)
    data = (folder / name).read_bytes()
    for other in [None, b"", *(harm(data, rng) for _ in range(12))]:
        (folder / name).unlink(missing_ok=True)
        if other is not None:
            (folder / name).write_bytes(other)
        try:
            assert read(source)[1] == want
        except lmdl.DataError as error:
            assert str(folder) in str(error)


def test_a_store_that_lost_its_metadata_does_not_train_on_prompts(tmp_path):
    path = shutil.copytree(version_1.STORE, tmp_path / "a.lmd")
    (path / "meta.json").unlink()
    with pytest.raises(lmdl.DataError, match=r"no meta\.json"):
        lmdl.open_corpus(path)


@pytest.mark.parametrize(
    "change",
    [{"tokenizer": {"name": "a", "file": "../notes.txt"}}, {"weights": "x"}, {"tokens": ""}, {"checksums": []}],
)
def test_edited_metadata_is_checked(tmp_path, change):
    path = shutil.copytree(version_1.STORE, tmp_path / "a.lmd")
    meta = json.loads((path / "meta.json").read_bytes())
    del meta["checksum"]
    (path / "meta.json").write_text(json.dumps(meta | change))
    with pytest.raises(lmdl.DataError, match=r"meta\.json is damaged"):
        lmdl.merge_datasets(path, tmp_path / "b")

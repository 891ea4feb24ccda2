"""Small inputs on which data loaders are known to go silently wrong."""

import gzip
import json
import subprocess
import sys
import zlib
from importlib.metadata import version

import numpy as np
import pytest
from texts import decoded, documents, expected, library_encoder, write_jsonl

import lm_dataloader as lmdl
from lm_dataloader.io.compression import zstd

ROWS = b'{"text": "oak"}\n{"text": "elm"}\n'


def unfinished_gzip():
    compressor = zlib.compressobj(wbits=31)
    return compressor.compress(ROWS) + compressor.flush(zlib.Z_FULL_FLUSH)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst"])
def test_a_compressed_file_cut_at_the_end_of_a_line(tmp_path, name):
    data = (
        unfinished_gzip()
        if name.endswith("gz")
        else zstd.ZstdCompressor().compress(ROWS, zstd.ZstdCompressor.FLUSH_BLOCK)
    )
    (tmp_path / name).write_bytes(data)
    with pytest.raises(lmdl.DataError, match=f"{name}.*truncated"):
        lmdl.encode(tmp_path / name, tmp_path / "a", tokenizer="bytes")
    assert not (tmp_path / "a.lmd").exists()


def test_gzip_files_joined_byte_for_byte(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(ROWS) * 2)
    assert decoded(lmdl.encode(tmp_path / "a.jsonl.gz", tmp_path / "a", tokenizer="bytes")) == ["oak", "elm"] * 2


@pytest.mark.parametrize("name", ["gpt", "llama", "digits", "own_rule", "wordpiece"])
def test_text_that_splitters_get_wrong(tmp_path, trained, name):
    texts = ["D'Souza", "l'Isle", "9 m²", "»\n", "ગુજરાતી", "a\x0cb", "Ⓜ", "8675309", "cfg.name = 4815162"]
    texts += ["tea \U0001fa77", "x\U0002ebf0", "e" + "\u0301" * 300]
    rows = [*map(json.dumps, texts), r'"fern \ud9a1 moss"']
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": {row}}}\n' for row in rows))
    store = lmdl.encode(tmp_path / "a.jsonl", tmp_path / "a", tokenizer=trained[name])
    want = expected(library_encoder(trained[name]), [*texts, "fern \ufffd moss"], store.tokenizer.eod_token)
    assert documents(store) == want
    package, release = store.meta.encoding["engine"].partition(",")[0].split()
    assert release == version(package) and store.tokenizer.library == f"tokenizers {version('tokenizers')}"


def test_the_start_token_does_not_depend_on_the_end_token(tmp_path, trained):
    ids = library_encoder(trained["llama"])("red kite")
    ended, bare = (
        lmdl.encode(iter(["red kite"]), tmp_path / str(end), tokenizer=trained["llama"], append_eod=end)
        for end in (True, False)
    )
    assert ended.meta.encoding["prefix"] == bare.meta.encoding["prefix"] == ids[:1]
    assert documents(bare) == [ids] and documents(ended) == [[*ids, ended.tokenizer.eod_token]]


def test_ranks_take_as_many_steps_on_uneven_files(tmp_path):
    files = [write_jsonl(tmp_path / f"{count}.jsonl", ["birch"] * count) for count in (9, 40)]
    stream = lmdl.LMStream(files, 8, tokenizer="bytes")
    for evaluation in (False, True):
        ranks = [
            list(lmdl.Loader(stream, 4, rank=rank, world_size=2, evaluation=evaluation, tensors="np"))
            for rank in (0, 1)
        ]
        targets = sum(np.count_nonzero(batch["shift_labels"] != -100) for batches in ranks for batch in batches)
        assert len(ranks[0]) == len(ranks[1]) == 5
        assert targets == (49 * 6 - 1 if evaluation else 36 * 8)


NEW_WORDS = """
import sys, numpy as np, lm_dataloader.tokenize.giga as giga, lm_dataloader as lmdl
giga.CACHE_BYTES_PER_CORE, giga.cpu_count = 2**23, lambda: 2
rng, memory = np.random.default_rng(0), []
def texts():
    for _ in range(400):
        letters = rng.integers(97, 123, (10000, 10), np.uint8)
        letters[:, 0] = 32
        memory.append(giga._private_memory())
        yield letters.tobytes().decode()
store = lmdl.encode(texts(), sys.argv[2], tokenizer=sys.argv[1], workers=2)
print(store.meta.encoding["engine"].split()[0], max(memory[:200]) >> 20, max(memory[200:]) >> 20)
"""


def test_memory_levels_off_on_words_that_never_repeat(tmp_path, trained):
    command = [sys.executable, "-c", NEW_WORDS, trained["gpt"], tmp_path / "a"]
    engine, early, late = subprocess.check_output(command, text=True, timeout=120).split()
    assert engine == "gigatoken" and int(late) - int(early) < 100

"""Small inputs on which data loaders are known to go silently wrong."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import zlib
from importlib.metadata import version

import numpy as np
import pytest
from chats import AGENT, chat, chat_tokenizer, says, write_rows
from stores import documents_of, write_store
from texts import byte_level, decoded, expected, library_encoder, prose, write_jsonl
from tokenizers import Regex, pre_tokenizers

import lm_dataloader as lmdl
from lm_dataloader.storage.compression import zstd

ROWS = b'{"text": "oak"}\n{"text": "elm"}\n'


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_only_a_newline_ends_a_line_and_only_the_first_mark_goes(tmp_path, chunk_bytes, mark):
    chunk_bytes(4)  # So that a block starts with the second mark.
    lines = ["ash", "oak\u2028\u2029\x85elm", "\ufefffir"]
    (path := tmp_path / "a.txt").write_bytes((mark + "\n".join(lines)).encode())
    options = {"tokenizer": "bytes", "split_on": "line"}
    assert decoded(lmdl.encode(path, tmp_path / "a", **options)) == decoded(lmdl.open_corpus(path, **options)) == lines


def test_tool_calls_keep_the_order_of_their_keys(tmp_path, trained):
    tokenizer, arguments = chat_tokenizer(trained["llama"], AGENT), [{"tea": 1, "cups": 2}, {"cups": 3, "tea": 4}]
    calls = [{"function": {"name": "brew", "arguments": one}} for one in arguments]
    rows = [{"m": [*chat("q"), says("assistant", "", tool_calls=[call])]} for call in calls]
    store = lmdl.encode(write_rows(tmp_path / "a.jsonl", rows), tmp_path / "a", tokenizer=tokenizer, messages_key="m")
    assert all(json.dumps(one) in tokenizer.decode(ids) for one, ids in zip(arguments, store, strict=True))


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


AWKWARD = ["D'Souza", "l'Isle", "9 m²", "»\n", "ગુજરાતી", "a\x0cb", "Ⓜ", "8675309", "cfg.name = 4815162"]
AWKWARD += ["tea \U0001fa77", "x\U0002ebf0", "e" + "\u0301" * 300]


@pytest.mark.parametrize("name", ["gpt", "llama", "digits", "own_rule", "wordpiece", "unigram", "sp_bpe", "sp_unigram"])
def test_text_that_splitters_get_wrong(tmp_path, trained, name):
    source = write_jsonl(tmp_path / "a.jsonl", [*AWKWARD, "fern \ud9a1 moss"])
    store = lmdl.encode(source, tmp_path / "a", tokenizer=trained[name])
    want = expected(library_encoder(trained[name]), [*AWKWARD, "fern \ufffd moss"], store.tokenizer.eod_token)
    assert documents_of(store) == want and store.meta.encoding["counts"]["lone_surrogates_replaced"] == 1
    package, release = store.meta.encoding["engine"].partition(",")[0].split()
    library = "sentencepiece" if name.startswith("sp_") else "tokenizers"
    assert release == version(package) and store.tokenizer.library == f"{library} {version(library)}"
    loader = lmdl.Loader(lmdl.LMStream(source, 8, tokenizer=trained[name]), 1, tensors="np")
    next(iter(loader))
    assert store.tokenizer.library in json.dumps(loader.state_dict())


def splitting_by(rules, texts):
    """A tokenizer in which each piece of these texts is one token, so that a wrong split changes the ids."""
    steps = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in rules]
    return byte_level(pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)]), texts)


DEEPSEEK_SPLITS = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
]


def test_deepseeks_rules_on_new_characters_and_digits(tmp_path):
    tokenizer = splitting_by(DEEPSEEK_SPLITS, AWKWARD)
    store = lmdl.encode(write_jsonl(tmp_path / "a.jsonl", AWKWARD), tmp_path / "a", tokenizer=tokenizer, eod_token=0)
    assert documents_of(store) == [[*tokenizer.encode(text).ids, 0] for text in AWKWARD]


_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K_SPLIT = "|".join(
    rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
)
O200K_SPLIT += r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.mark.parametrize(("repeated", "piece"), [("done;\n/opt/x", ";\n/"), ("row\t\n \n", "\t\n \n")])
def test_a_newline_is_no_safe_cut(tmp_path, short_is_long, repeated, piece):
    tokenizer, texts = splitting_by([O200K_SPLIT], [repeated * 9]), ["x" * n + repeated * 3000 for n in range(16)]
    assert len(tokenizer.encode(piece)) == 1
    for number, text in enumerate(texts):
        (tmp_path / f"{number:02}.txt").write_bytes(text.encode())
    want = [[*encoding.ids, 0] for encoding in tokenizer.encode_batch_fast(texts)]
    for workers in (1, 3):
        options = {"tokenizer": tokenizer, "eod_token": 0, "workers": workers}
        assert documents_of(lmdl.encode(tmp_path / "*.txt", tmp_path / str(workers), **options)) == want
    assert documents_of(lmdl.open_corpus(tmp_path / "*.txt", **options)) == want


def test_a_count_is_not_reused_for_another_tokenizer_at_the_same_path(tmp_path, trained):
    source, folder = write_jsonl(tmp_path / "a.jsonl", texts := [prose(30)]), tmp_path / "tokenizer"
    for name in ("gpt", "no_rule"):
        shutil.copytree(trained[name], folder, dirs_exist_ok=True)
        corpus = lmdl.open_corpus(source, tokenizer=folder)
        assert documents_of(corpus) == expected(library_encoder(folder), texts, corpus.tokenizer.eod_token)


@pytest.mark.parametrize("mode", ["pack", "fit", "pad"])
def test_a_window_gets_no_start_or_end_token_of_its_own(tmp_path, trained, mode):
    store = lmdl.encode(iter([text := prose(20)]), tmp_path / "a", tokenizer=trained["llama"])
    ids = [*library_encoder(trained["llama"])(text), store.tokenizer.eod_token]
    rows = lmdl.Loader(lmdl.LMDataset(store, 16, mode=mode), 1, evaluation=True, tensors="np")
    found = [[int(b["input_ids"][0, 0]), *b["shift_labels"][b["shift_labels"] != -100].tolist()] for b in rows]
    assert len(found) > 2 and sorted(found) == sorted(ids[at : at + 17] for at in range(0, len(ids) - 1, 16))


def test_weights_count_tokens_and_not_documents(tmp_path):
    sources = {
        "short": write_store(tmp_path / "a", [[1] * 3] * 300),
        "long": write_store(tmp_path / "b", [[2] * 900] * 9),
    }
    blend = lmdl.BlendableDataset({n: lmdl.LMDataset(s, 8) for n, s in sources.items()}, [1, 1], num_samples=100)
    assert np.bincount(np.ravel(list(blend))).tolist() == [0, 450, 450]
    summary = lmdl.Loader(blend, 4, tensors="np").summary(quiet=True)
    assert [line["share"] for line in summary["sources"].values()] == [0.5, 0.5]


def test_packing_after_a_shuffle_buffer_resumes_at_every_step(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [f"<{number}>" + "." * (number % 7) for number in range(60)])

    def loader():
        records = lmdl.load_dataset("json", data_files=str(source), split="train", streaming=True)
        return lmdl.Loader(lmdl.LMStream(records.shuffle(1, buffer_size=16), 16, tokenizer="bytes"), 3, tensors="np")

    unbroken = loader()
    states, rows = zip(*((unbroken.state_dict(), batch["input_ids"].tolist()) for batch in unbroken), strict=True)
    assert len(rows) == 10
    for step, state in enumerate(states[:-1], 1):
        (resumed := loader()).load_state_dict(json.loads(json.dumps(state)))
        assert tuple(batch["input_ids"].tolist() for batch in resumed) == rows[step:]


RESUME = """
import itertools, json, sys, lm_dataloader as lmdl
sources = {kind.__name__: kind(sys.argv[1], 8, tokenizer="bytes") for kind in (lmdl.LMDataset, lmdl.LMStream)}
loader = lmdl.Loader(lmdl.BlendableDataset(sources, [2, 1]), 2, tensors="np")
if state := json.load(sys.stdin):
    loader.load_state_dict(state)
rows = [batch["input_ids"].tolist() for batch in itertools.islice(loader, int(sys.argv[2]))]
print(json.dumps([rows, loader.state_dict()]))
"""


def test_a_run_resumes_again_and_again_in_new_processes(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [prose(9, seed) for seed in range(20)])

    def run(steps, state=None):
        command, env = [sys.executable, "-c", RESUME, source, str(steps)], os.environ | {"PYTHONHASHSEED": str(steps)}
        return json.loads(subprocess.check_output(command, input=json.dumps(state), env=env, text=True, timeout=120))

    found, state = [], None
    for steps in (7, 0, 5, 4):
        rows, state = run(steps, state)
        found += rows
    assert len(found) == 16 and [found, state] == run(16)


def test_the_start_token_does_not_depend_on_the_end_token(tmp_path, trained):
    ids = library_encoder(trained["llama"])("red kite")
    ended, bare = (
        lmdl.encode(iter(["red kite"]), tmp_path / str(end), tokenizer=trained["llama"], append_eod=end)
        for end in (True, False)
    )
    assert ended.meta.encoding["prefix"] == bare.meta.encoding["prefix"] == ids[:1]
    assert documents_of(bare) == [ids] and documents_of(ended) == [[*ids, ended.tokenizer.eod_token]]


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
import sys, numpy as np, lm_dataloader.tokenize.engines.gigatoken as giga, lm_dataloader as lmdl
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

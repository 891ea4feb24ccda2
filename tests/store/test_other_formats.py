"""Other tools' token files, written here by their published layouts, and by datatrove itself."""

import gzip
import json
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from servers import FileServer
from stores import documents_of, tokens_of

import lm_dataloader as lmdl
from lm_dataloader.cli.main import main

END = 50256
DOCUMENTS = [[5, 6, 7, END], [END], [0, 60000, 8, 9, 10, END], [11, 12, END]]
TOKENS = np.concatenate(DOCUMENTS)
SIZES = np.array([len(document) for document in DOCUMENTS])
ENDS = np.cumsum(SIZES)
STORES = Path(__file__).parents[1] / "data" / "stores"


def packed(*arrays):
    return b"".join(np.asarray(values, dtype).tobytes() for values, dtype in arrays)


def fairseq(folder):
    (folder / "a.bin").write_bytes(packed((TOKENS, "<u4")))
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 9, len(SIZES))
    (folder / "a.idx").write_bytes(header + packed((SIZES, "<i4"), (4 * (ENDS - SIZES), "<i8")))
    return "a", {}


def legacy_fairseq(folder):
    (folder / "a.bin").write_bytes(packed((TOKENS + 1, "<i4")))
    arrays = [1, 4, 4, 4, 4, *range(5), 0, *ENDS, *SIZES]
    (folder / "a.idx").write_bytes(b"TNTIDX\0\0" + packed((arrays, "<i8")))
    return "a.idx", {}


def legacy_neox(folder):
    (folder / "a.bin").write_bytes(packed((TOKENS, "<i4")))
    sentences = [1, 3, 1, 6, 3]
    arrays = [1, 4, 4, 5, 5, 5, *range(6), 0, *np.cumsum(sentences), *sentences, 0, 2, 3, 4, 5]
    (folder / "a.idx").write_bytes(b"TNTIDX\0\0" + packed((arrays, "<i8")))
    return "a.bin", {}


def datatrove(folder):
    (folder / "a.ds").write_bytes(packed((TOKENS, "<u4")))
    (folder / "a.ds.index").write_bytes(packed((ENDS, "<u8")))
    (folder / "a.ds.metadata").write_bytes(b"\xef\xbb\xbforg/name|4\r\n14\r\n14.0 T")
    return "a.ds", {}


def nanogpt(folder):
    (folder / "train.bin").write_bytes(packed((TOKENS, "<u2")))
    return "train.bin", {"dtype": "uint16", "eod_token": END}


def olmo(folder):
    (folder / "part-0.npy").write_bytes(packed((TOKENS, "<u4")))
    rows = [f'{end - size},{end},"an id,\nodd",s3://raw/a.gz,{size}\r\n' for size, end in zip(SIZES, ENDS, strict=True)]
    (folder / "part-0.csv.gz").write_bytes(gzip.compress("".join(rows).encode()))
    return "part-0.npy", {"dtype": np.uint32}


def numpy_array(folder):
    np.save(folder / "a.npy", TOKENS.astype(np.uint64))
    return "a.npy", {"eod_token": END}


def llmc(path, tokens, magic=20240520, version=1, dtype="<u2"):
    path.write_bytes(packed(([magic, version, len(tokens), *[0] * 253], "<i4"), (tokens, dtype)))
    return path


WRITERS = [fairseq, legacy_fairseq, legacy_neox, datatrove, nanogpt, olmo, numpy_array]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "files").mkdir()
    return tmp_path / "files"


@pytest.mark.parametrize("write", WRITERS)
def test_each_format_is_a_corpus_like_any_other(write, folder, tmp_path):
    name, options = write(folder)
    before = sorted(folder.iterdir())
    corpus = lmdl.open_corpus(folder / name, **options)
    merged = lmdl.merge_datasets(corpus, tmp_path / "merged")
    with FileServer(folder) as server:
        remote = lmdl.open_corpus(f"{server.url}/{name}", **options)
        for copy in (corpus, remote, merged, lmdl.open_corpus(folder, **options)):
            assert documents_of(copy) == documents_of(pickle.loads(pickle.dumps(copy))) == DOCUMENTS
            assert copy.fingerprint == merged.fingerprint
        for shuffle in (True, "block"):
            rows = [np.stack(list(lmdl.LMDataset(source, 3, shuffle=shuffle))) for source in (remote, merged)]
            assert np.array_equal(*rows)
    assert sorted(documents_of(lmdl.open_corpus(corpus.split([3, 1])))) == sorted(DOCUMENTS)
    mix = lmdl.BlendableDataset([lmdl.LMDataset(source, 4, mode="fit") for source in (corpus, merged)])
    assert set(next(iter(lmdl.Loader(mix, len(mix))))["input_ids"].flatten().tolist()) >= {5, 60000, 12}
    assert sorted(folder.iterdir()) == before


@pytest.mark.parametrize("write", [fairseq, legacy_fairseq, legacy_neox, datatrove, olmo, numpy_array])
def test_any_file_cut_short_is_refused(write, folder):
    name, options = write(folder)
    for path in sorted(folder.iterdir()):
        whole = path.read_bytes()
        for size in (0, 3, len(whole) - 8, len(whole) - 1) if path.suffix != ".metadata" else (0,):
            path.write_bytes(whole[:size])
            with pytest.raises(lmdl.DataError, match=folder.name):
                documents_of(lmdl.open_corpus(folder / name, **options))
        path.write_bytes(whole)


def test_a_store_that_datatrove_wrote():
    corpus = lmdl.open_corpus(STORES / "datatrove")
    assert (
        documents_of(corpus) == json.loads((STORES / "expected.json").read_text())["lm_dataloader_0.0.2.lmd"]
    )  # The same texts.
    assert corpus.tokenizer.name == "gpt2"


@pytest.mark.parametrize("write", [nanogpt, olmo, datatrove])
def test_a_type_that_is_not_recorded_is_asked_for(write, folder):
    name, _ = write(folder)
    (folder / "a.ds.metadata").write_text("gpt2\n14\n14.0 T")
    for source in (folder, folder / name):
        with pytest.raises(lmdl.DataError, match="Pass dtype"):
            lmdl.open_corpus(source)
    for wrong in ("float32", "uint17", *["uint16"] * (write is not nanogpt)):
        with pytest.raises(lmdl.DataError, match=wrong):
            lmdl.open_corpus(folder, dtype=wrong)


def test_a_file_with_no_index_is_one_document_unless_told_otherwise(folder):
    name, options = nanogpt(folder)
    whole = lmdl.open_corpus(folder / name, dtype="uint16")
    assert documents_of(whole) == [TOKENS.tolist()]
    assert [tokens_of(part) for part in whole.split([0.5, 0.5], shuffle=False)] == TOKENS.reshape(2, -1).tolist()
    assert len(lmdl.open_corpus(folder / name, **options)) == 4
    (folder / name).write_bytes(packed(([1, END, 2], "<u2")))  # What was found in the old file is not used again.
    assert documents_of(lmdl.open_corpus(folder / name, **options)) == [[1, END], [2]]


def test_llmc_shards(folder):
    llmc(folder / "web_train_000002.bin", [3, END, 4])
    llmc(folder / "web_train_000001.bin", [END, 1, END, 2])
    llmc(folder / "web_train_000010.bin", [128000, 5], 20240801, 7, "<u4")
    corpus = lmdl.open_corpus(folder, eod_token=END)
    assert documents_of(corpus) == [[END, 1], [END, 2], [3], [END, 4], [128000, 5]]
    llmc(folder / "web_val_000000.bin", [9])
    with pytest.raises(lmdl.DataError, match="held-out"):
        lmdl.open_corpus(folder)
    assert tokens_of(lmdl.open_corpus(folder / "*train*")) == tokens_of(corpus)
    for path, message in (
        (llmc(folder / "q.bin", [1], 20240522), "questions"),
        (llmc(folder / "v.bin", [1], version=2), "version 2"),
    ):
        with pytest.raises(lmdl.DataError, match=message):
            lmdl.open_corpus(path, dtype="uint16")


def test_rows_of_a_numpy_array_are_documents(folder):
    np.save(folder / "a.npy", TOKENS.reshape(2, 7))
    assert documents_of(lmdl.open_corpus(folder)) == TOKENS.reshape(2, 7).tolist()


def test_the_commands_convert(folder, tmp_path):
    nanogpt(folder)
    assert main(["merge", str(folder), str(tmp_path / "out"), "--dtype", "uint16", "--eod-token", str(END)]) == 0
    assert documents_of(lmdl.open_corpus(tmp_path / "out")) == DOCUMENTS


TRAINED = TOKENS % 2 == 0


def datatrove_masked(folder):
    (folder / "a.ds.loss").write_bytes(TRAINED.tobytes())
    return datatrove(folder)


def olmo_masked(folder):
    (folder / "token_ids_part_0000.npy").write_bytes(packed((TOKENS, "<u4")))
    (folder / "labels_mask_part_0000.npy").write_bytes(TRAINED.tobytes())
    return "token_ids_part_0000.npy", {"dtype": "uint32", "eod_token": END}


def neox_masked(folder):
    for name, values in (("a_chat_document", TOKENS), ("a_chat_label_document", np.where(TRAINED, TOKENS, -100))):
        (folder / f"{name}.bin").write_bytes(packed((values, "<i4")))
        arrays = packed((SIZES, "<i4"), (4 * (ENDS - SIZES), "<i8"), (range(5), "<i8"))
        (folder / f"{name}.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, 4, 5) + arrays)
    return "a_chat_document", {}


@pytest.mark.parametrize("write", [datatrove_masked, olmo_masked, neox_masked])
def test_loss_masks_are_kept(write, folder, tmp_path):
    name, options = write(folder)
    local = lmdl.open_corpus(folder, **options)
    with FileServer(tmp_path) as server:
        lmdl.merge_datasets(local, tmp_path / "merged")
        for source in (local, f"{server.url}/files/{name}", f"{server.url}/merged.lmd"):
            corpus = lmdl.open_corpus(source, **options)
            assert documents_of(corpus) == DOCUMENTS
            assert np.array_equal(np.concatenate([corpus.weights(number) for number in range(4)]), TRAINED)
            for shuffle in (True, "block"):
                rows = lmdl.LMDataset(corpus, 13, mode="pack", shuffle=shuffle).with_format("pair")
                assert np.array_equal(rows[0][1], np.where(TRAINED, TOKENS, -100)[1:])

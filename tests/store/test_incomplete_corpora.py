"""Files that would open as something they are not."""

import shutil

import numpy as np
import pytest
from servers import Fault, FileServer

import lm_dataloader as lmdl
from lm_dataloader.errors import DataError


def pairs(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return lmdl.encode(iter([{"p": "q", "c": "a"}]), path, tokenizer="bytes", prompt_key="p", completion_key="c")


def shard(path, metadata=None, mask=None):
    np.arange(4, dtype="<u2").tofile(path)
    if metadata:
        path.with_suffix(".ds.metadata").write_text(metadata)
    if mask:
        np.array([0, 0, 1, 1], "u1").tofile(path.with_name(mask))


@pytest.mark.parametrize("left", ["weights.bin", "origins.bin", "sources.json"])
def test_a_store_that_lost_its_meta(tmp_path, left):
    store = pairs(tmp_path / "a.lmd").path
    (copy := tmp_path / "b.lmd").mkdir()
    for name in ("dset.bin", "dset.idx", left):
        shutil.copy(store / name, copy)
    with pytest.raises(DataError, match=f"has {left}, but no meta.json"):
        lmdl.open_corpus(copy)


@pytest.mark.parametrize(("name", "denied"), [("a.lmd", "meta.json"), ("a.ds", "a.ds.loss")])
def test_a_denial_is_no_absence(tmp_path, name, denied):
    pairs(tmp_path / "a.lmd")
    shard(tmp_path / "a.ds", "gpt2|2\n4", "a.ds.loss")
    with FileServer(tmp_path) as server:
        assert lmdl.open_corpus(f"{server.url}/{name}").weights(0)[0] == 0
        server.fault = lambda request: Fault(status=403) if request.name.endswith(denied) else None
        with pytest.raises(DataError, match=f"{denied} was denied"):
            lmdl.open_corpus(f"{server.url}/{name}")


def test_a_server_that_denies_all_absent_names(tmp_path):
    class Secretive(FileServer):
        async def send(self, request, name):
            response = await super().send(request, name)
            if response.status == 404:
                response.set_status(403)
            return response

    shard(tmp_path / "a.ds", "gpt2|2\n4")
    with Secretive(tmp_path) as server:
        assert lmdl.open_corpus(f"{server.url}/a.ds")[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("first", "mask", "second"),
    [("a.ds", "a.ds.loss", "b.ds"), ("token_ids_part_0.npy", "labels_mask_0.npy", "token_ids_part_1.npy")],
)
def test_a_shard_that_lost_its_mask(tmp_path, first, mask, second):
    shard(tmp_path / first, mask=mask)
    shard(tmp_path / second)
    with pytest.raises(DataError, match=f"{second} has no loss mask"):
        lmdl.open_corpus(tmp_path, dtype="uint16")
    assert len(lmdl.open_corpus([tmp_path / first, tmp_path / second], dtype="uint16")) == 2


def test_a_bin_that_lost_its_index(tmp_path):
    store = pairs(tmp_path / "a.lmd").path
    (folder := tmp_path / "megatron").mkdir()
    for name in ("a.bin", "a.idx", "b.bin"):
        shutil.copy(store / f"dset{name[1:]}", folder / name)
    with pytest.raises(DataError, match=r"b\.bin has no index"):
        lmdl.open_corpus(folder, dtype="uint16")


@pytest.mark.parametrize("names", [("train.lmd", "val.lmd"), ("train/x.lmd", "val/x.lmd")])
def test_held_out_stores_beside_training_ones(tmp_path, names):
    for name in names:
        pairs(tmp_path / "train_run" / name)
    with pytest.raises(DataError, match=f"both {names[0]} and {names[1]}"):
        lmdl.open_corpus(tmp_path / "train_run")
    assert len(lmdl.open_corpus(tmp_path / "train_run" / "*train*")) == 1


def test_datatroves_metadata_is_checked(tmp_path):
    shard(tmp_path / "a.ds", "gpt2|2\n4\n4 T")
    shard(tmp_path / "b.ds", "Unknown Tokenizer|2|2\n4\n4 T")
    assert lmdl.open_corpus(tmp_path).tokenizer.name == "gpt2"
    shard(tmp_path / "b.ds", "neox|2\n4\n4 T")
    with pytest.raises(DataError, match="different tokenizers: 'gpt2' and 'neox'"):
        lmdl.open_corpus(tmp_path)
    shard(tmp_path / "b.ds", "gpt2|2\n10\n10 T")
    with pytest.raises(DataError, match=r"has 4 uint16 tokens, but b\.ds\.metadata says 10"):
        lmdl.open_corpus(tmp_path)

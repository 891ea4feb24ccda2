"""Configs, `explain` and `verify` name the very data that training gets."""

import json
import os
import shutil
import sys

import pytest
import yaml
from chats import write_rows
from configs import fields, numbers, write_config
from PIL import Image

import lm_dataloader as lmdl
from lm_dataloader.cerebras import stores
from lm_dataloader.cerebras.load import encode_config
from lm_dataloader.cli.main import main

ROWS = [{"text": f"{10 + number} 11 12"} for number in range(50)]
PAIRS = (
    [{"p": "11 12", "c": "21 22"}] * 4,
    8,
    "prompt_completion_text_read_hook",
    {"prompt_key": "p", "completion_key": "c"},
)


def divided(folder, held_out="val", rows=ROWS, **changes):
    splits = {"train": {"split_fraction": 0.8}, held_out: {"split_fraction": 0.2}}
    return write_config(folder, rows, 4, setup={"data_splits": splits}, **changes)


def damage(capsys, *arguments):
    capsys.readouterr()
    main(["verify", "--json", *map(str, arguments)])
    reports = json.loads(capsys.readouterr().out)
    return [{found["problem"]: found["documents"] for found in report["damage"]} for report in reports]


@pytest.mark.parametrize("held_out", ["val", "eval", "dev", "holdout"])
def test_a_section_opens_its_own_split(tmp_path, held_out, capsys):
    path, out = divided(tmp_path, held_out), tmp_path / "out"
    encode_config(path, output=str(out))
    for section in ("train_input", "eval_input"):
        assert fields(path, section, store=out) == fields(path, section)
    with pytest.raises(lmdl.DataError, match="holds the split 'train'"):
        lmdl.from_config(path, "eval_input", store=out / "train.lmd")
    with pytest.raises(lmdl.DataError, match="held-out"):
        lmdl.open_corpus(out, tokenizer=numbers(tmp_path))
    assert damage(capsys, out) == [{}, {}]


def test_sections_that_would_divide_otherwise_are_refused(tmp_path):
    path = divided(tmp_path)
    document = json.loads(json.dumps(yaml.safe_load(path.read_text())))
    document["eval_input"]["preprocessing"]["dataset"]["pack_sequences"] = False
    path.write_text(yaml.safe_dump(document))
    for section in document:
        with pytest.raises(lmdl.DataError, match="min_sequence_len"):
            lmdl.from_config(path, section)


def test_sections_of_any_name_must_divide_alike(tmp_path):
    path = divided(tmp_path)
    fit, check = json.loads(json.dumps(list(yaml.safe_load(path.read_text()).values())))
    path.write_text(yaml.safe_dump({"data": {"fit": fit}, "check": check}))
    assert len(lmdl.from_config(path, "check", split="val")) > 0
    check["preprocessing"]["dataset"]["pack_sequences"] = False
    path.write_text(yaml.safe_dump({"data": {"fit": fit}, "check": check}))
    for section in ("data.fit", "check"):
        with pytest.raises(lmdl.DataError, match="min_sequence_len"):
            lmdl.from_config(path, section)


def test_splits_carry_on_and_are_returned_again(tmp_path, monkeypatch):
    path, out = divided(tmp_path), str(tmp_path / "out")

    def stop(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stores, "write_corpora", stop)
        encode_config(path, output=out)
    with monkeypatch.context() as patch:
        patch.delattr(stores.Job, "write")  # Nothing is tokenized again.
        for _ in range(2):
            assert [len(store) for store in encode_config(path, output=out)] == [40, 10]
    shutil.rmtree(tmp_path / "out" / "val.lmd")
    os.utime(tmp_path / "rows.jsonl", (1, 1))
    assert len(encode_config(path, output=out)) == 2
    with pytest.raises(lmdl.DataError, match="other input"):
        encode_config(divided(tmp_path, rows=ROWS[::-1]), output=out)


def test_another_configs_module_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    paths = []
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        (folder / "twin.py").write_text("def read(row): return [{'content': [{'text': row['text']}]}]")
        paths.append(write_config(folder, ROWS, 4, "twin:read", setup={"mode": "pretraining"}))
    lmdl.from_config(paths[0], tensors="np")
    with pytest.raises(lmdl.DataError, match="a name of its own"):
        lmdl.from_config(paths[1])


def test_no_setting_is_ignored(tmp_path):
    with pytest.raises(lmdl.DataError, match="region 'prompt'"):
        lmdl.from_config(write_config(tmp_path, *PAIRS, processing={"semantic_loss_weight": {"prompt": 1}}))
    path = write_config(tmp_path, *PAIRS)
    assert [any(mask) for mask in fields(path, exclude=[1])["attention_mask"]] == [True, False, True, True]
    [store] = encode_config(path, output=str(tmp_path / "a"))
    with pytest.raises(lmdl.DataError, match="made with separator"):
        lmdl.from_config(write_config(tmp_path, *PAIRS, dataset={"sep_token": None}), store=store.path)


@pytest.mark.parametrize("place", [{}, {"rank": 0, "world_size": 2}], ids=str)
def test_ranks_are_not_guessed(tmp_path, place):
    store = lmdl.encode(write_rows(tmp_path / "a.jsonl", ROWS), tmp_path / "a", tokenizer="bytes")
    dataset, options = lmdl.LMDataset(store, 4), {"global_batch_size": 8, "tensors": "np"}
    run, later = lmdl.Loader(dataset, 2, rank=0, world_size=4, **options), lmdl.Loader(dataset, 2, **place, **options)
    list(zip(range(5), run, strict=False))
    later.load_state_dict(run.state_dict())
    assert {span.rank for span in later.explain(2)} == {None}
    assert later.explain(2, rank=1, world_size=4) == run.explain(2, rank=1)
    with pytest.raises(ValueError, match="not known"):
        later.explain(2, rank=0)


def test_verify_numbers_parts_as_the_corpus_does(tmp_path, capsys):
    files, out = [write_rows(tmp_path / name, ROWS) for name in ("a.jsonl", "b.jsonl")], tmp_path / "out"
    write_rows(files[1], ROWS[::-1])
    parts = [lmdl.encode(files, out, tokenizer=numbers(tmp_path), shard=(number, 2)) for number in range(2)]
    assert damage(capsys, out, "--source", files[0]) == [{}, {}]
    with (parts[1].path / "dset.bin").open("r+b") as file:
        file.write(b"\xff\xff")
    assert damage(capsys, out)[1]["ids are not from 0 to 99"] == [[50, 50]]
    for name in ("sources.json", "tokenizer.json"):
        (parts[0].path / name).write_bytes((parts[0].path / name).read_bytes()[:5])
    assert set(damage(capsys, out)[0]) == {"sources.json is missing or damaged", "tokenizer.json is damaged"}


def test_images_are_watched_and_our_output_is_not(tmp_path, capsys):
    for number in range(4):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(tmp_path / f"{number}.php", "PNG")
    rows = write_rows(tmp_path / "a.jsonl", [{"image": f"{number}.php", "caption": "11"} for number in range(4)])
    options = {"tokenizer": numbers(tmp_path), "image_key": "image", "caption_key": "caption", "image_dir": tmp_path}
    for number in range(2):
        lmdl.encode(rows, tmp_path / "parts", shard=(number, 2), **options)
        (tmp_path / f"{number}.log").write_text("done")
    assert len(lmdl.open_corpus(tmp_path / "parts")) == 4
    store = lmdl.encode(rows, tmp_path / "whole", **options).path
    Image.new("RGB", (9, 9), "blue").save(tmp_path / "2.php", "PNG")
    with pytest.raises(lmdl.DataError, match="other input"):
        lmdl.encode(rows, store, **options)
    assert damage(capsys, store, "--source", rows) == [{"the source gives other tokens": [[2, 2]]}]
    with (store / "images.bin").open("r+b") as file:
        file.write(b"x")
    assert damage(capsys, store) == [{"images.bin does not match its checksums": [[0, 3]]}]


@pytest.mark.parametrize("train", ["d/**/*.jsonl", "d*", "d/*", "d/s/r*", "link"])
def test_sections_that_reach_one_file_in_different_ways_are_refused(tmp_path, train):
    path = divided(tmp_path)
    for folder in ("d/s", "link"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "link/a.jsonl").symlink_to(shutil.copy(tmp_path / "rows.jsonl", tmp_path / "d/s"))
    sections = json.loads(json.dumps(yaml.safe_load(path.read_text())))
    for name, source in (("train_input", train), ("eval_input", "d/s/*.jsonl")):
        sections[name]["preprocessing"]["setup"]["data"]["source"] = str(tmp_path / source)
    path.write_text(yaml.safe_dump(sections))
    with pytest.raises(lmdl.DataError, match="would share documents"):
        lmdl.from_config(path)

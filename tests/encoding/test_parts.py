"""A folder of parts is verified, and rewritten, as one corpus."""

import json

import pytest
from chats import write_rows
from configs import numbers
from PIL import Image

import lm_dataloader as lmdl
from lm_dataloader.cli.main import main

ROWS = [{"text": f"{10 + number} 11 12"} for number in range(50)]


def damage(capsys, *arguments):
    capsys.readouterr()
    main(["verify", "--json", *map(str, arguments)])
    reports = json.loads(capsys.readouterr().out)
    return [{found["problem"]: found["documents"] for found in report["damage"]} for report in reports]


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

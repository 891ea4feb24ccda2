"""The limits of docs/reference/limits.md: input within each is read, and input past it is refused by name."""

import io
import json
import struct
import zlib

import pytest
from PIL import Image

import lm_dataloader as lmdl


@pytest.mark.parametrize("opening, closing", [("[", "]"), ('{"a":', "}")])
@pytest.mark.parametrize("depth", [58, 59, 64, 200, 10**6])
def test_nested_json(tmp_path, opening, closing, depth):
    row = '{"text": "fern", "deep": ' + opening * depth + "1" + closing * depth + "}"
    (path := tmp_path / "a.jsonl").write_text(row + "\n")
    for streaming in (False, True):
        options = {"data_files": str(path), "split": "train", "streaming": streaming}
        if depth <= 200:
            assert list(lmdl.load_dataset("json", **options)) == [json.loads(row)]
        else:
            with pytest.raises(lmdl.DataError, match="line 1: the row is nested too deeply"):
                list(lmdl.load_dataset("json", **options))


@pytest.mark.parametrize("name, start", [("a.jsonl", '{"text": "a"}\n{"text": "'), ("a.csv", 'text\n"')])
def test_a_record_that_never_ends(tmp_path, monkeypatch, chunk_bytes, name, start):
    chunk_bytes(1000)
    monkeypatch.setattr("lm_dataloader.records.chunk.MAX_RECORD_BYTES", 5000)
    (tmp_path / name).write_text(start + "moss " * 2**20)
    with pytest.raises(lmdl.DataError, match=r"line 2: .*longer than the limit"):
        lmdl.encode(tmp_path / name, tmp_path / "a", tokenizer="bytes")


def doubling(first, pattern):
    return f"k0: &k0 {first}\n" + "".join(f"k{n + 1}: &k{n + 1} " + pattern.replace("N", str(n)) for n in range(60))


CONFIGS = {
    "lists": (doubling("[1]", "[*kN, *kN]\n"), "100,000 values"),
    "merges": (doubling("{a: 1}", "{<<: [*kN, *kN]}\n"), "100,000 values"),
    "cycle": ("train_input: &a {preprocessing: *a}", "its own anchor"),
    "depth": ("a: " + "[" * 10**5, "64 deep"),
    "size": ("#" * (2**20 + 1), "1,048,576 bytes"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_configs(tmp_path, name):
    text, message = CONFIGS[name]
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(lmdl.DataError, match=message):
        lmdl.from_config(tmp_path / "a.yaml")


def test_an_image_of_too_many_pixels(tmp_path):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    png = file.getvalue()
    header = b"IHDR" + struct.pack(">II", 14000, 13000) + png[24:29]
    (tmp_path / "a.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    (tmp_path / "a.jsonl").write_text('{"image": "a.png", "caption": "a field"}\n')
    options = {"image_key": "image", "caption_key": "caption", "image_dir": tmp_path}
    with pytest.raises(lmdl.DataError, match=r"line 1.*limit of 178956970 pixels"):
        lmdl.encode(tmp_path / "a.jsonl", tmp_path / "a", tokenizer="bytes", **options)

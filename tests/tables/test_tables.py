"""Tables hold what the files held, and their methods do what those of `datasets` do."""

import gc
import json
import os
import pickle
import subprocess
import sys
from datetime import UTC, date, datetime
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from texts import SAMPLE, decoded

import lm_dataloader as lmdl
from lm_dataloader import DataError, load_dataset, load_from_disk

ROWS = [{"id": n, "text": f"{n} {SAMPLE[n % len(SAMPLE)][:40]}", "tags": [n] * (n % 4), "x": n / 8} for n in range(300)]
NOON = datetime(2024, 1, 2, 12)


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def load(path, kind="json", **options):
    return load_dataset(kind, data_files=path, split="train", **options)


def both(path, kind="json", **options):
    """The rows of the table, which the stream must give too."""
    rows = list(load(path, kind, **options))
    assert list(load(path, kind, streaming=True, **options)) == rows
    return rows


@pytest.fixture
def ours(tmp_path, chunk_bytes, monkeypatch):
    chunk_bytes(2000)
    monkeypatch.setattr("lm_dataloader.tables.storage.BATCH_BYTES", 1000)
    return load(write(tmp_path / "rows.jsonl", ROWS))


@pytest.fixture
def theirs():
    return datasets.Dataset.from_list(ROWS)


def test_prints_and_describes_itself_as_datasets_does(ours, theirs):
    assert repr(ours) == repr(theirs)
    assert repr(ours.features) == repr(dict(theirs.features))
    assert repr(ours["id"]) == repr(theirs["id"])
    assert repr(ours.train_test_split(0.1)) == repr(theirs.train_test_split(0.1))
    assert ours.dataset_size == pytest.approx(theirs.data.nbytes, rel=0.1)


@pytest.mark.parametrize(
    "key", [0, -1, np.int64(7), slice(5, 200), slice(290, 999), slice(9, 9), [299, 0, 7, 7, 2], range(3, 250, 2), []]
)
def test_rows_and_slices(ours, theirs, key):
    order = np.random.default_rng(0).permutation(300)
    assert ours[key] == theirs[key]
    assert ours.select(order)[key] == theirs.select(order)[key]


def test_any_rows_as_arrow(ours):
    for count in (1, 20, 5000):
        rows = np.random.default_rng(count).integers(-300, 300, count)
        assert ours.to_arrow(rows).to_pylist() == [ROWS[row] for row in rows]
    assert ours[::-7]["id"] == list(range(300))[::-7]
    for outside in (300, -301, [1, 300], range(301)):
        with pytest.raises(IndexError):
            ours[outside]
    with pytest.raises(TypeError, match="mask"):
        ours.select([True, False])


def appending(row):
    row["tags"].append(-1)
    return row


OPERATIONS = {
    "map": lambda t: t.map(lambda row: {"n": len(row["text"]), "text": row["text"].upper()}),
    "map in place": lambda t: t.map(appending),
    "map some rows": lambda t: t.map(lambda row: {"text": "late"} if row["id"] > 250 else {}),
    "map indices": lambda t: t.select(range(9, 99)).map(lambda row, n, k: {"n": n * k}, True, fn_kwargs={"k": 2}),
    "map batched": lambda t: t.map(lambda b: {"n": [len(b["id"])] * len(b["id"])}, batched=True, batch_size=70),
    "map more rows": lambda t: t.map(lambda b: {"w": b["text"] * 2}, batched=True, remove_columns=t.column_names),
    "map arrays": lambda t: t.map(lambda b: {"m": torch.ones(len(b["id"]), 2, 3, dtype=torch.long)}, batched=True),
    "map tensors": lambda t: t.map(lambda row: {"m": torch.arange(row["id"] % 3), "s": np.float32(2)}),
    "map inputs": lambda t: t.map(lambda a, b: {"sum": a + b}, input_columns=["id", "x"], remove_columns="id"),
    "map formatted": lambda t: t.with_format("numpy").map(lambda b: {"id": b["id"] * 2}, batched=True).with_format(),
    "filter": lambda t: t.filter(lambda row: row["id"] % 3).filter(lambda row, n: n % 2, with_indices=True),
    "filter batched": lambda t: t.filter(lambda b: [x > 9 for x in b["x"]], batched=True, batch_size=7),
    "filter all out": lambda t: t.filter(lambda row: False).map(lambda row: row),
    "columns": lambda t: t.rename_column("id", "n").remove_columns("x").select_columns(["text", "n"]),
    "split in order": lambda t: t.train_test_split(0.333, shuffle=False)["test"],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_match_datasets(ours, theirs, name):
    result, expected = OPERATIONS[name](ours), OPERATIONS[name](theirs)
    assert (list(result), result.column_names) == (list(expected), expected.column_names)
    assert list(ours) == ROWS


def test_processes_give_the_same_and_need_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import os, lm_dataloader as lmdl
print("started")
table = lmdl.load_dataset("json", data_files={write(tmp_path / "rows.jsonl", ROWS)!r}, split="train").shuffle(1)
def late(batch, rows):
    return {{"v": [None if row < 200 else str(row) for row in rows], "pid": [os.getpid()] * len(rows)}}
one, two = (table.map(late, True, batched=True, batch_size=32, num_proc=n) for n in (1, 2))
assert list(one.remove_columns("pid")) == list(two.remove_columns("pid")) and os.getpid() not in two["pid"]
assert two.filter(lambda b: b["v"], batched=True, batch_size=50, num_proc=2)["id"] == table["id"][200:]
""")
    env = os.environ | {"LMD_CACHE_DIR": str(tmp_path / "cache")}
    assert subprocess.run([sys.executable, script], stdout=subprocess.PIPE, check=True, env=env).stdout.split() == [
        b"started"
    ]
    assert not list((tmp_path / "cache").glob("scratch/*"))


def test_shuffle_and_split_are_repeatable_partitions(ours):
    assert ours.shuffle(1)["id"] == ours.shuffle(1)["id"] != ours.shuffle(2)["id"]
    assert sorted(ours.shuffle(1)["id"]) == list(range(300))
    parts = ours.train_test_split(test_size=30, seed=3)
    assert parts.num_rows == {"train": 270, "test": 30}
    assert sorted([*parts["train"]["id"], *parts["test"]["id"]]) == list(range(300))
    with pytest.raises(DataError, match="do not divide"):
        ours.train_test_split(200, 200)


@pytest.mark.parametrize("kind", ["torch", "numpy"])
@pytest.mark.parametrize("key", [3, slice(1, 4), [3, 7, 11]])
def test_formats_match_datasets(ours, theirs, kind, key):
    def described(value):
        if getattr(value, "dtype", None) is None or getattr(value.dtype, "kind", "") in ("U", "O"):
            return str(value) if isinstance(value, str) else [described(item) for item in value]
        return str(value.dtype).replace("float64", "float32"), value.tolist()  # `datasets` narrows only batches.

    result, expected = ours.with_format(kind)[key], theirs.with_format(kind)[key]
    assert {k: described(v) for k, v in result.items()} == {k: described(v) for k, v in expected.items()}


def test_dataloader_workers_share_the_files(ours):
    table = ours.map(lambda row: {"big": "x" * 1000}).with_format("torch", columns=["id"])
    assert len(pickle.dumps(table)) < 3000
    loader = torch.utils.data.DataLoader(table, batch_size=64, num_workers=2)
    assert torch.cat([batch["id"] for batch in loader]).tolist() == list(range(300))
    assert list(pickle.loads(pickle.dumps(table))[5]) == ["id"]


def test_a_function_that_runs_out_is_an_error_and_not_the_end(ours, tmp_path):
    for data in (ours, load(tmp_path / "rows.jsonl", streaming=True)):
        for method in (data.map, data.filter):
            with pytest.raises(RuntimeError, match="StopIteration"):
                list(method(lambda row: next(iter(())) if row["id"] == 9 else row))


def test_results_are_never_reused_and_go_with_their_table(ours):
    state = {"n": 1}
    first = ours.map(function := lambda row: {"n": state["n"]})
    state["n"] = 2
    assert (first[0]["n"], ours.map(function)[0]["n"]) == (1, 2)
    (path,), view, pickled = first._data.paths, first.select([4]), pickle.dumps(first)
    del first
    assert view[0]["id"] == 4 and path.exists()
    del view
    gc.collect()
    assert not path.parent.exists()
    with pytest.raises(DataError, match="save_to_disk"):
        pickle.loads(pickled)
    (left := path.parent.with_name("0" * 32)).mkdir()
    ours.map(function)
    assert not left.exists()


def test_conversion_is_reused_until_the_file_changes(tmp_path):
    path, cache = write(tmp_path / "a.jsonl", [{"v": 1}]), tmp_path / "cache"
    (file,) = load(path, cache_dir=cache)._data.paths
    written = file.stat().st_mtime_ns
    assert load(path, cache_dir=cache)._data.paths[0].stat().st_mtime_ns == written
    before = os.stat(path)
    write(Path(path), [{"v": 2}])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 1))
    assert load(path, cache_dir=cache)["v"] == [2]
    assert len(list(cache.iterdir())) == 1


def test_saved_tables_open_in_both_libraries(ours, theirs, tmp_path):
    splits = ours.map(lambda row: {"any": row["id"] or "none"}).rename_column("x", "y").train_test_split(0.2)
    splits.save_to_disk(tmp_path / "ours")
    load_from_disk(tmp_path / "ours").save_to_disk(tmp_path / "ours")
    for library in (lmdl, datasets):
        assert list(library.load_from_disk(str(tmp_path / "ours"))["train"]) == list(splits["train"])
    assert load_from_disk(tmp_path / "ours")["test"].fingerprint == splits["test"].fingerprint
    assert splits["test"].fingerprint != splits["test"].shuffle().fingerprint
    assert list(splits.to_datasets()["test"]) == list(splits["test"])

    labelled = theirs.add_column("label", [0, 1] * 150).cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    labelled.save_to_disk(tmp_path / "theirs", num_shards=3)
    table = load_from_disk(tmp_path / "theirs")
    assert list(table) == list(labelled)
    assert table.map(lambda row: row).rename_column("label", "y").to_datasets().features["y"].names == ["no", "yes"]


def test_saving_replaces_nothing_else_and_damage_is_found(ours, tmp_path):
    with pytest.raises(DataError, match="holds more"):
        ours.save_to_disk(tmp_path)
    ours.save_to_disk(tmp_path / "saved")
    (file,) = (tmp_path / "saved").glob("*.arrow")
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(DataError, match="truncated"):
        load_from_disk(tmp_path / "saved")


def test_mistakes_are_named(ours, tmp_path):
    with pytest.raises(AttributeError, match="to_datasets"):
        ours.sort("id")
    for mistake, message in {
        lambda: ours["txt"]: "no column 'txt'",
        lambda: ours.rename_column("id", "x"): "already",
        lambda: ours.map(lambda row: 1): "Return a dict",
        lambda: ours.map(lambda row: {"v": {1: 2}}): "keys are not strings",
        lambda: ours.map(lambda row: {"v": object()}): "no one Arrow type",
        lambda: ours.map(lambda batch: {"v": [1]}, batched=True): "remove_columns",
        lambda: ours.filter(lambda batch: True, batched=True): "one bool for each",
        lambda: load_dataset("json", data_files=tmp_path / "rows.jsonl", split="test"): "no split 'test'",
        lambda: load(write(tmp_path / "empty.jsonl", [])): "no rows",
    }.items():
        with pytest.raises(DataError, match=message):
            mistake()


CHANGING = {
    "id becomes text": ([7, 8, "7b"], "Json()"),
    "nulls first": ([None, None, "a"], "Value('string')"),
    "nested nulls": ([{"tags": [None]}, {"tags": []}, {"tags": [{"k": 1}]}], "{'tags': List({'k': Value('int64')})}"),
    "floats later": ([1, 2, 2.5], "Value('float64')"),
    "long integer and float": ([2**53 + 1, 2, 2.5], "Json()"),
    "beyond int64": ([1, 2, 2**64 - 1], "Json()"),
    "bools and numbers": ([1.5, 2.5, True], "Json()"),
    "other keys": ([{"cups": 2}, {"cups": 3}, {"room": "hall"}], "Json()"),
    "null is no missing key": (
        [{"a": 1, "b": None}, {"b": 2, "a": 1}, None],
        "{'a': Value('int64'), 'b': Value('int64')}",
    ),
    "dates": (["2024-01-02", "2024-01-02T03:04:05Z", "2024-01-03"], "Value('string')"),
    "nested dates": ([[{"on": "2024-01-02"}]] * 3, "List({'on': Value('string')})"),
}


@pytest.mark.parametrize("size", [1, 2**20])
@pytest.mark.parametrize("case", CHANGING)
def test_types_do_not_depend_on_blocks(tmp_path, chunk_bytes, case, size):
    chunk_bytes(size)
    values, feature = CHANGING[case]
    path = write(tmp_path / "a.jsonl", rows := [{"v": value} for value in values])
    assert both(path) == rows
    assert repr(load(path).features["v"]) == feature
    assert [type(row["v"]) for row in load(path, streaming=True)] == list(map(type, values))


LEAVES = st.none() | st.booleans() | st.integers(-(2**65), 2**65) | st.floats(allow_nan=False) | st.text(max_size=3)
VALUES = st.recursive(
    LEAVES, lambda v: st.lists(v, max_size=2) | st.dictionaries(st.sampled_from("ab"), v), max_leaves=4
)


@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.dictionaries(st.sampled_from("xy"), VALUES), min_size=1, max_size=5))
def test_any_json_comes_back(tmp_path_factory, chunk_bytes, rows):
    names, features = {name for row in rows for name in row}, []
    for size in (1, 40, 2**20):
        chunk_bytes(size)
        path = write(tmp_path_factory.mktemp("json") / "a.jsonl", rows)
        assert list(load(path)) == [{name: row.get(name) for name in names} for row in rows]
        assert list(load(path, streaming=True)) == rows
        features.append(load(path).features)
    assert features[0] == features[1] == features[2]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("line", [b'{"text": "b"', b"null", b"[1]", b'{"text": "b", "text": "c"}', b'{"text": "\xff"}'])
def test_bad_rows_stop_or_are_counted(tmp_path, caplog, line, streaming):
    path = tmp_path / "a.jsonl"
    path.write_bytes(b'{"text": "a \\ud9a1"}\n\n' + line + b'\n{"text": "d"}\n')
    with pytest.raises(DataError, match=r"a\.jsonl, line 3"):
        list(load(path, streaming=streaming))
    for _ in range(2):  # From the cache too.
        caplog.clear()
        assert list(load(path, streaming=streaming, skip_bad=True)) == [{"text": "a \ufffd"}, {"text": "d"}]
        assert "bad rows skipped: 1" in caplog.text and "lone surrogates replaced: 1" in caplog.text


@pytest.mark.parametrize("size", [1, 2**20])
def test_csv_text_is_never_retyped(tmp_path, chunk_bytes, size):
    chunk_bytes(size)
    path = tmp_path / "a.csv"
    path.write_text("text,zip,n,x,ok,word,on\n1,12,1,1,True,NA,2024-01-02\n2,007,,2.50,false,,2024-01-03\n")
    assert both(path, "csv") == [
        {"text": "1", "zip": "12", "n": 1, "x": 1.0, "ok": True, "word": "NA", "on": "2024-01-02"},
        {"text": "2", "zip": "007", "n": None, "x": 2.5, "ok": False, "word": "", "on": "2024-01-03"},
    ]
    rows = both(path, "csv", column_types={"zip": "int32", "x": "string"})
    assert [(row["zip"], row["x"]) for row in rows] == [(12, "1"), (7, "2.50")]


def test_csv_indexes_infinities_and_titles(tmp_path):
    (path := tmp_path / "a.csv").write_text(",x,\n0,-inf,\n1,2,\n")
    assert load(path, "csv")[:] == {"Unnamed: 0": [0, 1], "x": [float("-inf"), 2.0], "Unnamed: 2": ["", ""]}
    path.write_text("A title,\ntext,label\nelm,1\n")
    with pytest.raises(DataError, match="remove any title"):
        load(path, "csv")


def test_csv_types_hold_across_splits_and_late_rows(tmp_path):
    (tmp_path / "train.csv").write_text("v\n" + "1\n" * 1500 + "007\n2.5\n")
    (tmp_path / "test.csv").write_text("v\n1\n")
    assert load_dataset(tmp_path, split="test")["v"] == ["1"]
    assert [row["v"] for row in load_dataset(tmp_path, split="train", streaming=True)][-3:] == [1, "007", 2.5]


def test_text_files(tmp_path, short_is_long):
    long = "word " * 9000
    (path := tmp_path / "a.txt").write_bytes(f"\ufeffoak\u2028elm\r\n\r\n{long}\r\n007".encode())
    for sample_by, texts in {
        "line": ["oak\u2028elm", "", long, "007"],
        "paragraph": ["oak\u2028elm", f"{long}\n007"],
        "document": [f"oak\u2028elm\n\n{long}\n007"],
    }.items():
        assert both(path, "text", sample_by=sample_by) == [{"text": text} for text in texts]


def test_parquet_and_arrow_files_of_different_widths(tmp_path):
    small = pa.table({"n": pa.array([1], pa.int8()), "kind": pa.array(["a"]).dictionary_encode()})
    large = pa.table({"kind": pa.array(["b"], pa.large_string()), "n": [2**40]})
    for name, table in {"a": small, "b": large}.items():
        pq.write_table(table, tmp_path / f"{name}.parquet")
        with pa.ipc.new_file(tmp_path / f"{name}.arrow", table.schema) as writer:
            writer.write(table)
    for kind in ("parquet", "arrow"):
        assert both(str(tmp_path / f"*.{kind}"), kind) == [{"n": 1, "kind": "a"}, {"n": 2**40, "kind": "b"}]


def test_splits_and_slices(tmp_path):
    files = {"train": write(tmp_path / "a.jsonl", ROWS), "dev": [write(tmp_path / "b.jsonl", ROWS[:3])] * 2}
    assert load_dataset("json", data_files=files).num_rows == {"train": 300, "dev": 6}
    parts = load_dataset("json", data_files=files, split=["train[:1%]", "train[-2:]", "dev[:0]"])
    assert [list(part["id"]) for part in parts] == [[0, 1, 2], [298, 299], []]


@pytest.mark.parametrize("streaming", [False, True])
def test_encode_takes_tables_and_streams(tmp_path, streaming):
    path = write(tmp_path / "a.jsonl", [{"doc": {"body": text, f"k{n}": n}} for n, text in enumerate(SAMPLE)])
    data = load(path, streaming=streaming).shuffle(1)
    corpus = lmdl.encode(data, tmp_path / "out.lmd", tokenizer="bytes", json_key="doc.body")
    assert decoded(corpus) == [row["doc"]["body"] for row in data] != SAMPLE


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_a_format_rounds_no_column_that_map_only_reads(tmp_path, kind, batched, streaming):
    rows = [{"time": 1700000001.25 + n, "times": [0.1] * (n + 1), "n": n} for n in range(3)]

    def work(given):
        given["n"] += 1
        return {"late": given["time"] > len(given["times"])}

    data = load(write(tmp_path / "rows.jsonl", rows), streaming=streaming).with_format(kind)
    data = data.map(work, batched=batched).filter(lambda row: row["late"])
    assert list(data.with_format(None)) == [row | {"n": row["n"] + 1, "late": True} for row in rows]


def test_map_keeps_changes_made_in_place(tmp_path):
    rows = [{"list": [1, 2], "json": {"a": 1}, "text": "a"}, {"list": [], "json": {"b": 2}, "text": "b"}]
    table = load(write(tmp_path / "rows.jsonl", rows))

    def one(row):
        row["list"].append(9)
        row["json"]["c"] = 3
        return {"n": len(row["list"])}

    def many(batch):
        batch["list"][1].append(9)
        batch["text"][0] = "c"

    assert table.map(one)[0] == {"list": [1, 2, 9], "json": {"a": 1, "c": 3}, "text": "a", "n": 3}
    changed = table.map(many, batched=True)[:]
    assert (changed["list"], changed["text"]) == ([[1, 2], [9]], ["c", "b"])


def test_a_function_may_fill_the_same_array_for_every_batch(tmp_path):
    numbers = np.empty(10, np.int64)

    def doubled(batch):
        numbers[:] = batch["id"]
        return {"twice": np.multiply(numbers, 2, out=numbers)}

    table = load(write(tmp_path / "rows.jsonl", ROWS)).map(doubled, batched=True, batch_size=10)
    assert table["twice"] == list(range(0, 600, 2))


def test_csv_digits_are_numbers_only_without_leading_zeros_or_rounding(tmp_path):
    (path := tmp_path / "rows.csv").write_text(f"a,b,c,d,e\n0,1,1,1,1\n10,01,00,{10**17},{10**19}\n")
    assert both(str(path), "csv")[1] == {"a": 10, "b": "01", "c": "00", "d": 10**17, "e": str(10**19)}


def test_column_types_that_cannot_apply_are_named(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text("zip\n12\n")
    other = write(tmp_path / "b.jsonl", [{"zip": "12"}])
    for mistake, message in {
        lambda: load(path, "csv", column_types={"Zip": "string"}): "no column 'Zip'",
        lambda: load(path, "csv", column_types={"zip": "int"}): "gives 'zip' the type 'int'",
        lambda: load(other, column_types={"zip": "int64"}): "is for CSV",
        lambda: load_dataset(tmp_path, data_files=["a.csv", "b.jsonl"]): "Load them separately",
    }.items():
        with pytest.raises(DataError, match=message):
            mistake()
    assert list(load(path, "csv", streaming=True, column_types={"Zip": "string"})) == [{"zip": 12}]
    assert "['Zip']" in caplog.text


@pytest.mark.parametrize("batch_bytes", [1, 2**20])
def test_class_names_stay_only_while_they_hold_for_every_row(tmp_path, monkeypatch, batch_bytes):
    monkeypatch.setattr("lm_dataloader.tables.storage.BATCH_BYTES", batch_bytes)
    for file, names in {"a": ["no", "yes"], "b": ["no", "yes"], "c": ["yes", "no"]}.items():
        features = datasets.Features(y=datasets.ClassLabel(names=names))
        datasets.Dataset.from_dict({"y": [0, 0, 1, 1]}, features).to_parquet(tmp_path / f"{file}.parquet")
    table = load(str(tmp_path / "[ab].parquet"), "parquet")
    assert table.map(lambda b: {"y": list(b["y"])}, batched=True, batch_size=2).features["y"].names == ["no", "yes"]
    doubled = table.map(lambda b: {"y": [2 * y for y in b["y"]]}, batched=True, batch_size=2)
    assert repr(doubled.features["y"]) == repr(load(tmp_path, "parquet").features["y"]) == "Value('int64')"


@pytest.mark.parametrize("values", [[date(2024, 1, 2), NOON], [NOON, NOON.replace(tzinfo=UTC)], [NOON, 3]])
def test_map_refuses_times_that_one_type_would_alter(ours, values):
    assert ours.select([0, 1]).map(lambda row: {"t": values[0] if row["id"] else None})["t"] == [None, values[0]]
    with pytest.raises(DataError, match="no one Arrow type"):
        ours.select([0, 1]).map(lambda row: {"t": values[row["id"]]})


def test_map_keeps_the_rows_for_which_it_gives_no_column(tmp_path):
    table = load(write(tmp_path / "rows.jsonl", [{"id": n} for n in range(2500)]))
    result = table.map(lambda row: {"late": 1} if row["id"] >= 2000 else {}, remove_columns="id")
    assert result["late"] == [None] * 2000 + [1] * 500


def test_split_names_may_have_capitals(tmp_path):
    for name in ("Train", "TEST"):
        (tmp_path / f"{name}.csv").write_text(f"text\n{name}\n")
    splits = lmdl.load_dataset(str(tmp_path))
    assert {name: list(table["text"]) for name, table in splits.items()} == {"train": ["Train"], "test": ["TEST"]}


@pytest.mark.parametrize("shuffle", [True, False])
def test_copies_of_a_row_stay_in_one_part(tmp_path, shuffle):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"id": {number}}}\n' for number in range(200)))
    numbers = [*range(200), *range(100), *range(50)]
    table = lmdl.load_dataset("json", data_files=tmp_path / "rows.jsonl", split="train").select(numbers)
    train, test = (list(part["id"]) for part in table.train_test_split(70, shuffle=shuffle).values())
    assert not set(train) & set(test) and sorted(train + test) == sorted(numbers) and 68 <= len(test) <= 70
    assert list(table.train_test_split(70, shuffle=False, version=1)["test"]["id"]) == numbers[-70:]
    with pytest.raises(lmdl.DataError, match="Copies of a row"):
        table.select([7] * 10).train_test_split(0.5, shuffle=shuffle)

"""An error offers skip_bad only where skipping would help."""

import json

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import lm_dataloader as lmdl

ROWS = [{"text": f"row {number}", "id": number} for number in range(20)]
PAIR = {"prompt": "Hi", "completion": "Hello"}
PAIR_KEYS = {"prompt_key": "prompt", "completion_key": "completion"}


def error_of(tmp_path, name, rows, **options):
    source = tmp_path / name
    if name == "iterator":
        source = iter(rows)
    elif name.endswith(".jsonl"):
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif name.endswith(".json"):
        source.write_text(json.dumps(rows, indent=1))
    else:
        (pq.write_table if name.endswith(".parquet") else pa.csv.write_csv)(pa.Table.from_pylist(rows), source)
    with pytest.raises(lmdl.DataError) as error:
        lmdl.encode(source, tmp_path / "out.lmd", **{"tokenizer": "bytes", **options})
    return str(error.value)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.csv", "iterator"])
@pytest.mark.parametrize("key", ["body", "meta.body"])
def test_a_wrong_key(tmp_path, name, key):
    message = error_of(tmp_path, name, ROWS, json_key=key)
    assert "--json-key" in message and "--skip-bad" not in message


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "iterator"])
@pytest.mark.parametrize("rows", [ROWS, ROWS[:1]], ids=["many", "one"])
@pytest.mark.parametrize(
    ("options", "remedy"), [({"json_key": "id"}, "--json-key"), ({"tokenizer": None}, "--tokenizer")]
)
def test_a_key_of_another_type_or_no_tokenizer(tmp_path, name, rows, options, remedy):
    message = error_of(tmp_path, name, rows, **options)
    assert remedy in message and "--skip-bad" not in message


def test_a_wrong_key_for_fine_tuning(tmp_path):
    message = error_of(tmp_path, "a.jsonl", [PAIR] * 3, prompt_key="question", completion_key="completion")
    assert "--prompt-key" in message and "--skip-bad" not in message


def test_a_field_that_can_be_ignored(tmp_path):
    message = error_of(tmp_path, "a.jsonl", [PAIR, PAIR | {"rejected": "Go away"}], **PAIR_KEYS)
    assert "--ignore-fields" in message and "--skip-bad" not in message


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "iterator"])
@pytest.mark.parametrize("place", [0, 7, 20])
@pytest.mark.parametrize("bad", [{"body": "a"}, {"text": 7}])
def test_one_bad_row_among_good_ones(tmp_path, name, place, bad):
    assert "--skip-bad" in error_of(tmp_path, name, [*ROWS[:place], bad, *ROWS[place:]])


def test_one_bad_pair_among_good_ones(tmp_path):
    assert "--skip-bad" in error_of(tmp_path, "a.jsonl", [{"completion": "a"}, PAIR], **PAIR_KEYS)

"""With no tokenizer every row of text fails, so skipping bad rows is no remedy."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lm_dataloader as lmdl
from lm_dataloader.cli.main import main

ROWS = [{"text": "The ferry leaves at seven."}, {"text": "It does not wait."}]
FILES = {
    "a.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "one.jsonl": json.dumps(ROWS[0]),
    "a.json": json.dumps(ROWS, indent=1),
    "chats.jsonl": json.dumps({"messages": [{"role": "user", "content": "Hi"}]}),
    "a.csv": "text\nHi\nthere\n",
    "a.txt": "Hi",
}


@pytest.mark.parametrize("name", [*FILES, "a.parquet"])
def test_a_command_asks_for_a_tokenizer_and_not_for_skip_bad(name, tmp_path, capsys):
    path = tmp_path / name
    if name in FILES:
        path.write_text(FILES[name])
    else:
        pq.write_table(pa.Table.from_pylist(ROWS), path)
    for command in (["encode", str(path), "-o", str(tmp_path / "a.lmd")], ["index", str(path)]):
        assert main(command) == 1
        message = capsys.readouterr().err
        assert "--tokenizer" in message and "--skip-bad" not in message


@pytest.mark.parametrize("make", [lambda: iter(ROWS), lambda: pa.Table.from_pylist(ROWS)])
def test_so_does_encode_of_objects(make, tmp_path):
    with pytest.raises(lmdl.DataError, match="tokenizer") as error:
        lmdl.encode(make(), tmp_path / "a.lmd")
    assert "skip_bad" not in str(error.value)

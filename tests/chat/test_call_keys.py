"""A call's arguments reach the template as they were written."""

import json

from chats import AGENT, chat, chat_tokenizer, says, write_rows

import lm_dataloader as lmdl


def test_tool_calls_keep_the_order_of_their_keys(tmp_path, trained):
    tokenizer, arguments = chat_tokenizer(trained["llama"], AGENT), [{"tea": 1, "cups": 2}, {"cups": 3, "tea": 4}]
    calls = [{"function": {"name": "brew", "arguments": one}} for one in arguments]
    rows = [{"m": [*chat("q"), says("assistant", "", tool_calls=[call])]} for call in calls]
    store = lmdl.encode(write_rows(tmp_path / "a.jsonl", rows), tmp_path / "a", tokenizer=tokenizer, messages_key="m")
    assert all(json.dumps(one) in tokenizer.decode(ids) for one, ids in zip(arguments, store, strict=True))

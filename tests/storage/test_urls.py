"""URLs with a query, and URLs of tokenizers and templates."""

import os
import shutil
import traceback

import pytest
from chats import AGENT, chat, chat_tokenizer, write_rows
from servers import FileServer

import lm_dataloader as lmdl
from lm_dataloader.cli.main import main
from lm_dataloader.errors import DataError

SECRET = "hush" + "hush"


@pytest.fixture
def server(tmp_path):
    (tmp_path / "site").mkdir()
    with FileServer(tmp_path / "site") as server:
        server.query = f"a=1,2&sig={SECRET}"
        yield server


def signed(server, name):
    return f"{server.url.replace('//', f'//me:{SECRET}@')}/{name}?{server.query}"


def test_a_query_tells_files_apart(tmp_path):
    class ByQuery(FileServer):
        async def handle(self, request):
            return await self.send(request, request.query["id"])

    for text in ("one", "two"):
        os.utime(write_rows(tmp_path / text, [{"text": text}]), (1e9, 1e9))  # The same size and ETag.
    with ByQuery(tmp_path) as server:
        urls = {text: f"{server.url}/a.jsonl?id={text}" for text in ("one", "two")}
        corpora = {text: lmdl.open_corpus(url, tokenizer="bytes") for text, url in urls.items()}
        assert all(corpus[0].tolist() == [*text.encode(), 256] for text, corpus in corpora.items())
        assert corpora["one"].path != corpora["two"].path
        lmdl.encode(urls["one"], tmp_path / "out", tokenizer="bytes")
        with pytest.raises(DataError, match="other input"):
            lmdl.encode(urls["two"], tmp_path / "out", tokenizer="bytes")


@pytest.mark.parametrize("name", ["tok", "tok/tokenizer.json"])
def test_a_tokenizer_and_a_template_by_url(trained, server, tmp_path, name):
    tokenizer, messages = chat_tokenizer(trained["llama"]), chat("q", "a")
    tokenizer.save_pretrained(server.root / "tok")
    (server.root / "agent.jinja").write_text(AGENT)
    for url, template in ((None, None), (signed(server, "agent.jinja"), AGENT)):
        options = {"tokenizer": signed(server, name), "chat_template": url, "messages_key": "m", "overwrite": True}
        store = lmdl.encode(iter([{"m": messages}]), tmp_path / "out", **options)
        assert store[0].tolist() == tokenizer.apply_chat_template(messages, chat_template=template)["input_ids"]
        assert (store.tokenizer.name, store.tokenizer.eod_token) == (f"{server.url}/{name}", tokenizer.eos_token_id)
        assert not any(SECRET.encode() in file.read_bytes() for file in store.path.iterdir())


def test_a_sentencepiece_model_by_url(trained, server, tmp_path):
    shutil.copy(trained["sp_bpe"], server.root / "a.model")
    sources = (trained["sp_bpe"], signed(server, "a.model"))
    stores = [lmdl.encode(iter(["the oak"]), tmp_path / str(n), tokenizer=source) for n, source in enumerate(sources)]
    assert stores[0][0].tolist() == stores[1][0].tolist()
    table = lmdl.load_dataset("json", data_files=str(write_rows(tmp_path / "a.jsonl", [{"text": "the oak"}])))["train"]
    assert table.tokenize(sources[1])[0]["input_ids"] == stores[0][0].tolist()[:-1]


@pytest.mark.parametrize("name", ["absent.json", "absent", "bad.model"])
@pytest.mark.parametrize("option", ["tokenizer", "chat_template"])
def test_errors_show_no_credentials(server, tmp_path, option, name):
    (server.root / "bad.model").write_bytes(b"\xff\xff")
    options = {"tokenizer": "bytes", "chat_template": "chatml", option: signed(server, name)}
    with pytest.raises(DataError) as caught:
        lmdl.encode(iter([{"m": chat("q", "a")}]), tmp_path / "out", messages_key="m", **options)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert f"{server.url}/{name}" in str(caught.value) or "UTF-8" in str(caught.value)


def test_merge_keeps_a_comma_in_a_query(server, tmp_path):
    local = lmdl.encode(iter(["text"]), server.root / "a.lmd", tokenizer="bytes").path
    url = signed(server, "a.lmd")
    assert main(["merge", f"{local},{local},{url},{url}", str(tmp_path / "out")]) == 0
    assert len(lmdl.open_corpus(tmp_path / "out")) == 4

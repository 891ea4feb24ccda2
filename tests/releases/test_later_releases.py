"""What a later release may add without harm to this one's stores."""

import json

from stores import documents_of

import lm_dataloader as lmdl
from lm_dataloader.util.checksum import checksum_of


def test_keys_of_a_later_release_are_ignored(tmp_path):
    store = lmdl.encode(iter(["some text"]), tmp_path / "a", tokenizer="bytes")
    fields = json.loads((store.path / "meta.json").read_text())
    del fields["checksum"]
    fields["later"], fields["tokenizer"]["later"] = 1, 2
    (store.path / "meta.json").write_text(json.dumps(fields | {"checksum": checksum_of(fields)}))
    assert documents_of(lmdl.open_corpus(store.path)) == [[*b"some text", 256]]


def test_a_new_option_changes_no_settings_hash(monkeypatch):
    from lm_dataloader.encoding.encoder import Encoder
    from lm_dataloader.encoding.options import Options

    before, plain = Encoder("bytes", Options()).settings_hash(), Options.plain
    monkeypatch.setattr(Options, "later", 3, raising=False)
    monkeypatch.setattr(Options, "plain", lambda self: plain(self) | {"later": 3})
    assert (
        Encoder("bytes", Options()).settings_hash() == before != Encoder("bytes", Options(strip=True)).settings_hash()
    )

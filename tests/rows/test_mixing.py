"""Splits that leak, blends that repeat, and arguments that would be ignored."""

import json
import logging
import os
import pickle
import signal

import numpy as np
import pytest
from stores import documents_of, numbered, numbered_corpus, tokens_of, write_store
from tokenizers import Tokenizer, normalizers, pre_tokenizers

import lm_dataloader as lmdl
from lm_dataloader.chat.sample import Document, Pair, Region
from lm_dataloader.corpus.documents import DocumentBatch
from lm_dataloader.store.writer import create_store
from lm_dataloader.util.checksum import checksum_of


def store_of(path, sizes):
    """Each token is the number of its document."""
    with create_store(path, np.dtype("i4")) as writer:
        writer.append(DocumentBatch(np.arange(len(sizes)).repeat(sizes), np.asarray(sizes)))
    return lmdl.open_corpus(path)


def loader_of(dataset, batch_size=4, **options):
    return lmdl.Loader(dataset, batch_size, tensors="np", **options)


@pytest.mark.parametrize(("documents", "fraction"), [(2_000_000, 0.0001), (40_000, 0.005)])
def test_a_huge_document_does_not_spoil_the_sample(tmp_path, documents, fraction):
    sizes = np.full(documents + 1, 4)
    sizes[documents // 3] = documents
    corpus = store_of(tmp_path / "a", sizes)
    train, held_out = corpus.split([1 - fraction, fraction])
    chosen = np.unique(tokens_of(held_out))
    assert len(np.unique(chosen * 20 // documents)) == 20 and (np.diff(chosen) > 1).mean() > 0.9
    assert held_out.num_tokens == pytest.approx(fraction * corpus.num_tokens, rel=0.02)
    assert len(train) + len(held_out) == len(corpus) and not np.isin(tokens_of(train), chosen).any()


def test_huge_documents_that_are_most_of_a_corpus_are_in_every_part(tmp_path, caplog):
    corpus = write_store(tmp_path / "a", numbered([3] * 2000 + [300_000], first=0))
    parts = [np.array(tokens_of(part)) for part in corpus.split([0.8, 0.2])]
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(306_000))
    assert [(part < 6000).sum() for part in parts] == [4800, 1200] and len(parts[1]) == 61_200
    assert "cut between the parts" in caplog.text


@pytest.mark.parametrize("sizes", [[0.8, 0.2], [-1, 400]])
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("copies", ["select", "shuffled", "list"])
def test_copies_stay_in_one_part(tmp_path, sizes, shuffle, copies):
    store = write_store(tmp_path / "a", numbered([3] * 1000))
    corpus = store.select(np.random.default_rng(0).integers(0, 1000, 2000))
    if copies != "select":
        corpus = corpus.shuffle() if copies == "shuffled" else lmdl.open_corpus([store, lmdl.open_corpus(store.path)])
    train, held_out = corpus.split(sizes, shuffle=shuffle)
    assert not set(tokens_of(train)) & set(tokens_of(held_out))
    assert sorted(documents_of(train) + documents_of(held_out)) == sorted(documents_of(corpus))
    assert abs(len(held_out) - 400) <= 4 and documents_of(pickle.loads(pickle.dumps(train))) == documents_of(train)


def test_a_view_excludes_its_documents_through_any_split(tmp_path):
    documents = numbered([4] * 300)
    store, bad = write_store(tmp_path / "a", documents), [3, 77, 150, 151, 299]
    view = lmdl.open_corpus(store.path).select(bad)
    for corpus in (*store.split([0.7, 0.3]), store.shuffle(1), store.select([77, 5, 77]), store):
        rows = lmdl.LMDataset(corpus, 4, mode="pad", shuffle=False, exclude=view)
        blank = [not row["input_ids"].any() for row in rows]
        assert blank == [documents.index(document) in bad for document in documents_of(corpus)]
    with pytest.raises(lmdl.DataError, match="view of other files"):
        lmdl.LMDataset(write_store(tmp_path / "b", documents[:5]), 4, exclude=view)


@pytest.mark.parametrize("nested", [False, True])
def test_one_store_twice_in_a_blend_has_no_twins(tmp_path, nested):
    documents = numbered([9] * 20_000)
    a, b = (lmdl.LMDataset(write_store(tmp_path / name, documents), 8) for name in "ab")
    other = lmdl.LMDataset(numbered_corpus([9] * 50, first=10**6), 8)
    mix = lmdl.BlendableDataset([a, lmdl.BlendableDataset([b, other], [1, 0]) if nested else b], [1, 1])
    loader = loader_of(mix, 32)
    firsts = np.array([loader.batch(step)["input_ids"][:, 0] for step in range(100)])
    assert sum(32 - len(set(batch)) for batch in firsts) <= 4  # By chance, one or two.
    next(iter(loader))
    resumed = loader_of(mix, 32)
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed))["input_ids"][:, 0].tolist() == firsts[1].tolist()
    assert all(7 in resumed.find(span.document, span.source) for span in resumed.explain(7)[:4])


@pytest.mark.parametrize("edit", ["swap", "tail", "select"])
def test_a_state_is_refused_by_a_store_that_differs_anywhere(tmp_path, edit):
    documents = numbered([120] * 2000)
    store = write_store(tmp_path / "a", documents)
    order = [0, 2, 1, *range(3, 2000)]
    if edit == "select":
        other = store.select(order)
    else:
        edited = [documents[n] for n in order] if edit == "swap" else [[*d[:100], *d[:99:-1]] for d in documents]
        other = write_store(tmp_path / "b", edited)
    assert other.fingerprint == store.fingerprint
    with pytest.raises(lmdl.DataError, match="checksums"):
        loader_of(lmdl.LMDataset(other, 16)).load_state_dict(loader_of(lmdl.LMDataset(store, 16)).state_dict())


def test_a_state_is_accepted_by_the_same_documents_stored_in_another_way(tmp_path):
    a, b = (write_store(tmp_path / name, numbered([5] * 40, first)) for name, first in (("a", 1), ("b", 500)))
    for number, view in enumerate((a.shuffle(1), lmdl.open_corpus([a, b]), a.select(range(40)))):
        before, after = (
            loader_of(lmdl.LMDataset(c, 8)) for c in (view, lmdl.merge_datasets(view, tmp_path / f"m{number}"))
        )
        next(iter(before))
        after.load_state_dict(before.state_dict())
        assert np.array_equal(next(iter(after))["input_ids"], next(iter(before))["input_ids"])


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("kind", ["stream", "blend"])
def test_a_stream_resumes_from_any_batch_of_a_step(tmp_path, kind, drop_last):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "{f"line {n} " * 50}"}}\n' for n in range(2600)))

    def fresh():
        stream = lmdl.LMStream(tmp_path / "a.jsonl", 2048, tokenizer="bytes", workers=1, pool_bytes=2**18)
        dataset = stream if kind == "stream" else lmdl.BlendableDataset([stream], [1], num_samples=500)
        return loader_of(dataset, 32, global_batch_size=224, drop_last=drop_last)

    loader, run = fresh(), []
    for _ in range(2):
        run += [(batch["input_ids"].tobytes(), loader.num_targets(), loader.state_dict()) for batch in loader]
    for number in range(len(run) // 2 + 2):
        resumed = fresh()
        resumed.load_state_dict(run[number][2])
        assert resumed.state_dict() == run[number][2]
        batches = (batch for _ in range(2) for batch in resumed)
        for want in run[number + 1 : number + 4]:
            assert (next(batches)["input_ids"].tobytes(), resumed.num_targets(), resumed.state_dict()) == want


def test_looking_at_a_loader_changes_nothing():
    dataset = lmdl.LMDataset(numbered_corpus([9] * 200), 8)
    first, second = loader_of(dataset, 4), loader_of(dataset, 6)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    repr(second), len(second), second.step, second.rank, second.batch(0), second.num_targets(), second.explain(1)
    second.summary(quiet=True), second.find(0), second.dropped_rows
    assert second.state_dict() == first.state_dict()


def test_leaving_a_loaded_position_is_logged(caplog):
    dataset = lmdl.LMDataset(numbered_corpus([9] * 20), 8)
    first, second = loader_of(dataset), loader_of(dataset)
    list(first), next(iter(first))
    second.load_state_dict(first.state_dict())
    with caplog.at_level(logging.WARNING):
        second.set_epoch(1)
        assert not caplog.text
        second.set_epoch(0)
    assert "set_epoch(0) leaves the position just loaded" in caplog.text and second.step == 0


def test_arguments_cannot_be_changed_afterwards():
    dataset = lmdl.LMDataset(numbered_corpus([9] * 20), 8)
    mix = lmdl.BlendableDataset([dataset])
    loader = loader_of(mix)
    changes = [(loader, "global_batch_size"), (loader, "batch_size"), (loader, "rank"), (loader, "device")]
    for target, name in [*changes, (dataset, "seq_length"), (dataset, "seed"), (mix, "weights"), (mix, "num_samples")]:
        with pytest.raises(AttributeError):
            setattr(target, name, 16)


def test_a_subclass_s_items_are_used_or_refused():
    class Doubled(lmdl.LMDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    corpus = numbered_corpus([9] * 20)
    doubled, want = Doubled(corpus, 8), [(2 * row).tolist() for row in lmdl.LMDataset(corpus, 8)]
    assert [row.tolist() for row in doubled] == want
    assert [row.tolist() for row in doubled.__getitems__([0, 1])] == want[:2]
    for use in (loader_of, lambda dataset: lmdl.BlendableDataset([dataset])):
        with pytest.raises(TypeError, match=r"Doubled\.__getitem__ would never be called"):
            use(doubled)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("kind", ["store", "evaluation", "stream", "table", "records"])
def test_a_forked_child_goes_on_with_its_parent_s_iterator(tmp_path, kind):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(f'{{"text": "{n:0>90}", "n": {n}}}\n' for n in range(20_000)))
    if kind in ("table", "records"):
        dataset = lmdl.load_dataset("json", data_files=str(path), split="train", streaming=kind == "records")
    else:
        dataset = (lmdl.LMStream if kind == "stream" else lmdl.LMDataset)(path, 64, tokenizer="bytes")
    batches = iter(loader_of(dataset, 50, evaluation=kind == "evaluation"))
    next(batches), next(batches), next(batches)

    def rest():
        return checksum_of([batch.get("input_ids", batch.get("n")).tolist() for batch in batches])

    if not (child := os.fork()):
        signal.alarm(60)
        try:
            (tmp_path / "child").write_text(rest())
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert (tmp_path / "child").read_text() == rest()


def test_keys_of_a_later_release_are_ignored(tmp_path):
    store = lmdl.encode(iter(["some text"]), tmp_path / "a", tokenizer="bytes")
    fields = json.loads((store.path / "meta.json").read_text())
    del fields["checksum"]
    fields["later"], fields["tokenizer"]["later"] = 1, 2
    (store.path / "meta.json").write_text(json.dumps(fields | {"checksum": checksum_of(fields)}))
    assert documents_of(lmdl.open_corpus(store.path)) == [[*b"some text", 256]]


def test_a_new_option_changes_no_recipe(monkeypatch):
    from lm_dataloader.encoding.encoder import Encoder
    from lm_dataloader.encoding.options import Options

    before, plain = Encoder("bytes", Options()).settings_hash(), Options.plain
    monkeypatch.setattr(Options, "later", 3, raising=False)
    monkeypatch.setattr(Options, "plain", lambda self: plain(self) | {"later": 3})
    assert (
        Encoder("bytes", Options()).settings_hash() == before != Encoder("bytes", Options(strip=True)).settings_hash()
    )


CHANGES = {
    "normalizers": lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.NFKC()),
    "normalizers differ": lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Replace("colour", "color")),
    "splitting rules": lambda tokenizer: setattr(
        tokenizer, "pre_tokenizer", pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    ),
    "end tokens": lambda tokenizer: None,
}


def encoded(path, tokenizer, text="Some text.", eod_token=50256):
    return lmdl.encode(iter([text] * 9), path, tokenizer=tokenizer, eod_token=eod_token, engine="reference")


@pytest.mark.parametrize("change", CHANGES)
def test_tokenizers_with_one_vocabulary_and_other_rules_are_refused(tmp_path, hub, change):
    tokenizer = Tokenizer.from_file(f"{hub('openai-community/gpt2')}/tokenizer.json")
    a = encoded(tmp_path / "a", tokenizer)
    CHANGES[change](tokenizer)
    b = encoded(tmp_path / "b", tokenizer, eod_token=198 if change == "end tokens" else 50256)
    with pytest.raises(lmdl.DataError, match=change):
        lmdl.merge_datasets([a, b], tmp_path / "c")
    sources = [lmdl.LMDataset(a, 8), lmdl.LMDataset(b, 8)]
    with pytest.raises(lmdl.DataError, match=change):
        lmdl.BlendableDataset(sources)
    assert len(lmdl.BlendableDataset(sources, check_tokenizers=False)) == sum(map(len, sources))


def test_a_tokenizer_that_only_adds_tokens_is_accepted(tmp_path, hub):
    from transformers import AutoTokenizer

    folder = hub("openai-community/gpt2")
    wide = AutoTokenizer.from_pretrained(folder)
    wide.add_tokens(["<tool>", "quick brown"])
    stores = [encoded(tmp_path / "a", f"{folder}/tokenizer.json"), encoded(tmp_path / "b", wide, "Use <tool>.")]
    for number, order in enumerate((stores, stores[::-1])):
        merged = lmdl.merge_datasets(order, tmp_path / f"m{number}")
        assert merged.tokenizer.vocab_size == 50259 and "<tool>" in merged.tokenizer_file()[1].decode()
    assert lmdl.BlendableDataset([lmdl.LMDataset(store, 8) for store in stores]).tokenizer.vocab_size == 50259


LONG = "word " * 40
HOOKS = {
    "one region": (lambda record: [Region(record["text"], 1)], True),
    "masked title": (lambda record: Document([Region("Title: ", 0), Region(record["text"], 1)]), True),
    "prompt": (lambda record: [Region("Question: ", 0), Region(record["text"], 1)], False),
    "trained prompt": (lambda record: Pair([Region("Question: ", 1), Region(record["text"], 1)]), False),
}


@pytest.mark.parametrize("way", ["store", "merged view", "raw", "stream"])
@pytest.mark.parametrize("hook", HOOKS)
def test_long_text_goes_on_in_further_rows_whatever_its_weights(tmp_path, hook, way):
    (path := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in [LONG, "short"] * 5)
    )
    read_hook, is_text = HOOKS[hook]
    options = {"tokenizer": "bytes", "read_hook": read_hook}
    if way in ("raw", "stream"):
        dataset = (lmdl.LMStream if way == "stream" else lmdl.LMDataset)(path, 64, **options)
    else:
        corpus = lmdl.encode(path, tmp_path / "a", **options)
        dataset = lmdl.LMDataset(
            corpus if way == "store" else lmdl.merge_datasets(corpus.shuffle(), tmp_path / "b"), 64
        )
    trained = sum(int((batch["shift_labels"] == ord("d")).sum()) for batch in loader_of(dataset))
    assert trained == (200 if is_text else 0)
    assert dataset.counts.get("overlong_conversations_dropped", 0) == (0 if is_text else 5)


def test_the_samples_of_one_chat_stay_in_one_part(tmp_path):
    template = (
        "{% for m in messages %}<{{ m.role }}>{% if loop.last and m.reasoning_content %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "reasoning_content": "Hm.", "content": "So."}]
    (tmp_path / "a.jsonl").write_text((json.dumps({"messages": turns * 3}) + "\n") * 100)
    options = {"tokenizer": "bytes", "messages_key": "messages", "chat_template": template}
    store = lmdl.encode(tmp_path / "a.jsonl", tmp_path / "a", **options)
    for corpus in (store, store.shuffle(), lmdl.open_corpus(tmp_path / "a.jsonl", **options)):
        lines = [part.origins(np.arange(len(part))).places["line"].tolist() for part in corpus.split([0.8, 0.2])]
        assert list(map(len, lines)) == [240, 60] and not set(lines[0]) & set(lines[1])

"""Runs that release 0.1.0 stopped part-way. data/v1/runs.json has their states, and checksums of what followed."""

import bz2
import json
import zlib

import numpy as np
from stores import numbered_corpus, write_store
from version_1 import STORE

import lm_dataloader as lmdl
from lm_dataloader.chat.sample import Region


def lines(name, count):
    return b"".join(b'{"text": "%b %d%b", "n": %d}\n' % (name, n, b"." * (n % 97), n) for n in range(count))


def files(folder, suffix=""):
    """Three files of very different sizes. bzip2 gives the same bytes on every system, which gzip does not."""
    (folder / "data").mkdir(exist_ok=True)
    for name, count in (("a", 16_000), ("b", 5_000), ("c", 300)):
        data = lines(name.encode(), count)
        (folder / "data" / f"{name}.jsonl{suffix}").write_bytes(bz2.compress(data, 1) if suffix else data)
    return folder / "data"


def stream(source, **options):
    return lmdl.LMStream(source, 256, tokenizer="bytes", seed=3, pool_bytes=2**19, workers=1, **options)


def records(folder):
    return lmdl.load_dataset("json", data_files=f"{files(folder)}/*", split="train", streaming=True)


def table(folder):
    return lmdl.load_dataset("json", data_files=f"{files(folder)}/b.jsonl", split="train")


def long_text(folder):
    (folder / "book.txt").write_bytes(b"".join(b"Sentence %d of the book.\n" % n for n in range(250_000)))
    return folder / "book.txt"


def documents(count=3000):
    return numbered_corpus([number * number % 23 + 1 for number in range(count)])


def blend_with_stream(folder):
    stored = lmdl.encode(files(folder, ".bz2") / "c.jsonl.bz2", folder / "c.lmd", tokenizer="bytes")
    return lmdl.BlendableDataset({"stream": stream(folder / "data"), "store": lmdl.LMDataset(stored, 256)}, [0.8, 0.2])


def store_twice(folder):
    corpus = documents()
    return lmdl.BlendableDataset([lmdl.LMDataset(corpus, 16), lmdl.LMDataset(corpus, 16)], [0.5, 0.5])


def split_with_a_huge_document(folder, version=1):
    store = write_store(folder / "huge.lmd", [[n % 1000, n // 1000] for n in range(100_000)] + [range(100_000)])
    return lmdl.LMDataset(store.split([0.99, 0.01], version=version)[0], 64)


def hook_options():
    return {"tokenizer": "bytes", "read_hook": lambda record: [Region(record["text"], 1)]}


def chats():
    for n in range(3000):
        yield {
            "id": n,
            "messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "." * (n % 50)}],
        }


def split_stream_of_chats(folder):
    return stream(list(chats()), messages_key="messages", chat_template="chatml").split([0.7, 0.3])[0]


RUNS = {
    "text from a hook": lambda folder: lmdl.LMDataset(files(folder) / "c.jsonl", 64, **hook_options()),
    "stream of text from a hook": lambda folder: lmdl.LMStream(files(folder) / "b.jsonl", 64, **hook_options()),
    "split stream of chats": split_stream_of_chats,
    "record stream": lambda folder: records(folder).shuffle(5, buffer_size=500).select_columns("n"),
    "table": lambda folder: table(folder).shuffle(1).select_columns("n"),
    "stream of records": lambda folder: stream(records(folder).shuffle(5, buffer_size=500)),
    "split stream": lambda folder: stream(files(folder)).split([0.8, 0.2], seed=1)[0],
    "split stream of records": lambda folder: stream(records(folder)).split([0.8, 0.2])[0],
    "split stream of one text": lambda folder: stream(long_text(folder)).split([0.5, 0.5])[0],
    "compressed stream": lambda folder: stream(files(folder, ".bz2")),
    "compressed stream, fit": lambda folder: stream(files(folder, ".bz2"), mode="fit"),
    "compressed stream, split twice": lambda folder: (
        stream(files(folder, ".bz2")).split([0.9, 0.1])[0].split([0.5, 0.5])[1]
    ),
    "blend with a stream": blend_with_stream,
    "one store twice": store_twice,
    "split": lambda folder: lmdl.LMDataset(documents().split([0.9, 0.1])[0], 16),
    "split with a huge document": split_with_a_huge_document,
    "split of repeats": lambda folder: lmdl.LMDataset(
        documents().select(np.arange(5000) % 3000).split([0.8, 0.2], version=1)[0], 16
    ),
    "excluded": lambda folder: lmdl.LMDataset(STORE, 24, exclude=[3, 4]),
}


def loader_of(dataset):
    return lmdl.Loader(dataset, 8, tensors="np")


def checksums_of_two_epochs(loader):
    """Of the rest of this epoch, and of the next."""
    checksums = []
    for _ in range(2):
        checksum = 0
        for batch in loader:
            for name in sorted(batch.keys() & {"input_ids", "labels", "n"}):
                checksum = zlib.crc32(np.asarray(batch[name], "<i8").tobytes(), checksum)
        checksums.append(checksum)
    return checksums


def through_json(state):
    return json.loads(json.dumps(state))

"""Encoding chats with masks, beside `transformers`; and packed fine-tuning batches, beside plain ones."""

import json
import random
from importlib.metadata import distribution
from itertools import islice
from pathlib import Path

import lm_dataloader as lmdl

from .harness import Result, best_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model's template, which we get as it is, with the tags that `transformers` needs for a mask.
TAGGED = (
    "{% for message in messages %}{% if loop.first and messages[0]['role'] != 'system' %}"
    "{{ '<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n' }}"
    "{% endif %}{{ '<|im_start|>' + message['role'] + '\n' }}{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
)
# Real templates, from TRL's wheel. Both sides get the twin that has those tags.
REAL = ("llama3_1", "qwen3", "gemma4")
CHATS, PEER_CHATS = 30_000, 2_000
SEQ_LENGTH, BATCH_SIZE, BATCHES = 2048, 32, 1500


def make_chats(corpus: Path, fields: dict[str, str]) -> list[list[dict[str, str]]]:
    """Chats of one to five exchanges, 2 kB on average. Each reply also has `fields`."""
    with corpus.open(encoding="utf-8") as file:
        text = " ".join(json.loads(line)["text"] for line in islice(file, 20_000))
    rng, chats, place = random.Random(0), [], 0
    for _ in range(CHATS):
        chats.append([])
        for turn in range(2 * rng.randint(1, 5)):
            size = rng.randint(20, 940 if turn % 2 else 350)
            content, place = text[place : place + size], (place + size) % (len(text) - 1000)
            role = {"role": "assistant", **fields} if turn % 2 else {"role": "user"}
            chats[-1].append({**role, "content": content})
    return chats


def encoding(job: str, corpus: Path, scratch: Path, fields: dict[str, str], template: str | None = None) -> Result:
    from transformers import AutoTokenizer

    chats, path = make_chats(corpus, fields), scratch / "chats.jsonl"
    options = {"messages_key": "messages", "chat_template": template, "overwrite": True}
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats), "utf-8")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def ours() -> lmdl.Corpus:
        return lmdl.encode(path, scratch / "chats", tokenizer=tokenizer, **options)

    def theirs(chats: list[list[dict[str, str]]]) -> dict[str, list[list[int]]]:
        return tokenizer.apply_chat_template(chats, chat_template=template or TAGGED, return_assistant_tokens_mask=True)

    seconds, sample = best_of(ours, 2), chats[:PEER_CHATS]
    store, right = lmdl.open_corpus(scratch / "chats"), theirs(sample[:200])
    assert [store[number].tolist() for number in range(200)] == right["input_ids"]
    assert [store.weights(number).tolist() for number in range(200)] == right["assistant_masks"]
    peer = PEER_CHATS / best_of(lambda: theirs(sample), 2)
    note = "Ours from file to store, the fast engine's start-up included; the peer's in memory, as one batch."
    return Result(job, "chats/s", CHATS / seconds, {"apply_chat_template": peer}, note)


def real_template(name: str) -> str:
    return distribution("trl").locate_file(f"trl/chat_templates/{name}_training.jinja").read_text("utf-8")


def batches(scratch: Path) -> list[Result]:
    chats = lmdl.open_corpus(scratch / "chats")
    plain = lmdl.encode(({"input_ids": ids} for ids in chats), scratch / "plain", tokenizer_vocab_size=2**16)

    def speed(corpus: lmdl.Corpus, format: str) -> float:
        dataset = lmdl.LMDataset(corpus, SEQ_LENGTH, BATCHES * BATCH_SIZE, mode="fit")
        seconds = best_of(lambda: sum(1 for _ in lmdl.Loader(dataset, BATCH_SIZE, format=format)))
        return BATCHES * BATCH_SIZE * SEQ_LENGTH / seconds / 1e6

    return [
        Result(
            f"Packed fine-tuning batches, {name}", "M tokens/s", speed(chats, name), {"no masks": speed(plain, name)}
        )
        for name in ("hf", "megatron")
    ]


def run(corpora: list[Path], scratch: Path) -> list[Result]:
    corpus = next((path for path in corpora if path.name == "english.jsonl"), corpora[0])
    return [
        *(encoding(f"Encoding chats with masks, {name}", corpus, scratch, {}, real_template(name)) for name in REAL),
        encoding("Encoding chats with masks, replies with extra fields", corpus, scratch, {"name": "ann"}),
        encoding("Encoding chats with masks", corpus, scratch, {}),
        *batches(scratch),
    ]

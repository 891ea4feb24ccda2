"""Texts and tokenizers for the tests, and what each tokenizer's own library makes of a text."""

import json
import random
import sys
from importlib.metadata import version
from pathlib import Path

RELEASE_1 = not version("tokenizers").startswith("0.")  # It trains nothing, and transformers cannot use it.
ROOT = Path(__file__).parent.parent
SAMPLE_FILE = ROOT / "examples" / "sample.jsonl"
SAMPLE = [json.loads(line)["text"] for line in SAMPLE_FILE.read_text("utf-8").splitlines()]
LLAMA_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
LLAMA_SPLIT += r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_BITS = [" ", " ", "  ", "\n", "\t", "\r\n", "'", "'s", "'LL", "the", "The", "1", "23", "456", ".", "/", "##", "é"]
_BITS += [
    "e\u0301",
    "中",
    "\xa0",
    "İ",
    "Σ",
    "\u200d",
    "▁",
    "²",
    "Ⓜ",
    "\x0c",
    "\x7f",
    "\x04",
    "\U0001fa77",
    "\U0002ebf0",
]
_BITS += ["x" * 60, "\u1ac0\u20d8", "\u0301" * 40, "<s>", "</s>", "<|endoftext|>", "[SEP]", "<mask>", "D'Souza", "»\n"]


def odd_texts(count, seed=0):
    rng = random.Random(seed)

    def bit():
        return rng.choice(_BITS) if rng.random() < 0.9 else chr(rng.randrange(1, 0x3400))

    return ["".join(bit() for _ in range(rng.randrange(1, 12))) for _ in range(count)]


def prose(words, seed=0):
    rng = random.Random(seed)
    return " ".join(rng.choices(" ".join(SAMPLE).split(" "), k=words))


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), "utf-8")
    return path


def decoded(corpus):
    """The texts of a corpus made with the `bytes` tokenizer."""
    assert all(document[-1] == 256 for document in corpus)
    return [bytes(document[:-1].tolist()).decode() for document in corpus]


def library_encoder(path):
    """Text to ids, by the library that owns the file at `path`."""
    import sentencepiece

    if str(path).endswith(".model"):
        return sentencepiece.SentencePieceProcessor(str(path)).encode
    tokenizer = library_tokenizer(path)
    return lambda text: tokenizer.encode(text).ids


def library_tokenizer(folder):
    """The object of `tokenizers` that encodes, under either release."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
    return tokenizer.compile() if RELEASE_1 else tokenizer


def expected(encode, texts, eod):
    """The documents that the contract promises."""
    nothing = encode("")
    rows = [ids for ids in map(encode, texts) if ids != nothing]
    return [ids if nothing[-1:] == [eod] else [*ids, eod] for ids in rows]


def byte_level(splitter, texts):
    """A BPE tokenizer over bytes, trained on these texts."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    )
    return tokenizer


def train_tokenizers(folder):
    import sentencepiece
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

    corpus = [*SAMPLE, *SAMPLE, "done;\n/opt/x " * 9, "row\t\n \n" * 9, "aaaaaaaa 12345678 " * 9]
    paths = {}

    def save(name, tokenizer, eos):
        paths[name] = folder / name
        paths[name].mkdir()
        tokenizer.save(str(paths[name] / "tokenizer.json"))
        config = {"eos_token": eos, "tokenizer_class": "PreTrainedTokenizerFast"}
        (paths[name] / "tokenizer_config.json").write_text(json.dumps(config))

    def after(step, use_regex):
        return pre_tokenizers.Sequence([step, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)])

    for name, splitter in {
        "gpt": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "llama": after(pre_tokenizers.Split(Regex(LLAMA_SPLIT), "isolated"), False),
        "digits": after(pre_tokenizers.Digits(individual_digits=True), True),
        "own_rule": after(pre_tokenizers.Split(Regex(r" ?[^\s.,]+|[.,]|\s+"), "isolated"), False),
        "no_rule": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    }.items():
        tokenizer = byte_level(splitter, corpus)
        tokenizer.add_special_tokens(["<s>", "<|endoftext|>", "</s>"])
        if name == "llama":
            bos = [("<s>", tokenizer.token_to_id("<s>"))]
            tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
        save(name, tokenizer, "</s>")

    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    tokenizer.train_from_iterator(
        corpus, trainers.WordPieceTrainer(vocab_size=600, special_tokens=specials, show_progress=False)
    )
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    save("wordpiece", tokenizer, None)

    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(" {2,}"), " ")])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    options = {"special_tokens": ["<unk>", "</s>"], "unk_token": "<unk>", "show_progress": False}
    tokenizer.train_from_iterator(corpus, trainers.UnigramTrainer(vocab_size=400, **options))
    save("unigram", tokenizer, "</s>")

    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    for name, options in {"unigram": {"vocab_size": 300}, "bpe": {"vocab_size": 800, **plain}}.items():
        paths[f"sp_{name}"] = folder / f"{name}.model"
        with paths[f"sp_{name}"].open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(corpus), model_writer=file, model_type=name, minloglevel=2, **options
            )
    return paths


if __name__ == "__main__":  # For tests under `tokenizers` 1: see LMD_TEST_TOKENIZERS in conftest.py.
    Path(sys.argv[1]).mkdir()
    train_tokenizers(Path(sys.argv[1]))

"""Small tokenizers in the styles of masked models, and a naive model of masked rows."""

from functools import cache

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

STYLES = ("bert", "roberta", "xlm-r")


def documents(count):
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("abcdeéfghi"), size)) for size in random.integers(1, 9, 300)]
    return [" ".join(words[n] for n in random.integers(0, 300, size)) for size in random.integers(1, 40, count)]


@cache
def tokenizer_of(style):
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    options = {"vocab_size": 120, "special_tokens": specials, "show_progress": False}
    if style == "bert":
        options["special_tokens"] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        tokenizer, trainer = Tokenizer(models.WordPiece(unk_token="[UNK]")), trainers.WordPieceTrainer(**options)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    elif style == "roberta":
        tokenizer, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(**options)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    else:
        tokenizer, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **options)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    if style != "bert":
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.train_from_iterator(documents(120), trainer)
    return tokenizer


def naive_pieces(style, texts, length):
    for text in texts:
        cls, *ids, sep = tokenizer_of(style).encode(text).ids
        for start in range(0, len(ids), length - 2):
            yield (cls, *ids[start : start + length - 2], sep)


def originals(batch):
    return np.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])

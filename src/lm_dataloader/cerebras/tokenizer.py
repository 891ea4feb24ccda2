"""The tokenizer that a config names, and its special tokens."""

import json
from pathlib import Path
from typing import Any

from ..errors import DataError
from ..storage.urls import is_url
from ..tokenize.definition import AddedToken, with_added_tokens
from ..tokenize.load import load_reference
from ..tokenize.reference import HuggingFace, Reference
from ..util.extras import require
from .hooks import imported
from .read import suggestion
from .schema import Processing

_END = "<|endoftext|>"
_FILES = {"gpt2tokenizer": ("encoder_file", "vocab_file"), "neoxtokenizer": ("encoder_file",)}


def load_tokenizer(processing: Processing, folder: Path) -> Reference:
    hub, custom, params = processing.huggingface_tokenizer, processing.custom_tokenizer, processing.tokenizer_params
    if hub and not custom:
        if params and is_url(hub):
            raise DataError("processing.tokenizer_params does not go with a tokenizer's URL. Give a name or a path.")
        if not params:
            return load_reference(hub)
        transformers = require("transformers", "processing.tokenizer_params with a huggingface_tokenizer")
        return load_reference(transformers.AutoTokenizer.from_pretrained(hub, **params))
    if hub or not custom:
        raise DataError("Give exactly one of processing.huggingface_tokenizer and processing.custom_tokenizer.")
    if custom.lower() in _FILES:
        return _from_files(custom.lower(), params)
    if ":" not in custom and "." not in custom:
        raise DataError(f"processing.custom_tokenizer is {custom!r}. {suggestion(custom, [*_FILES, 'module:Class'])}")
    return load_reference(imported("processing.custom_tokenizer", custom, folder)(**params))


def token_id(reference: Reference, token: str | None) -> int | None:
    return (reference.vocabulary() or {}).get(token) if token else None


def _from_files(kind: str, params: dict[str, Any]) -> Reference:
    for key in params.keys() - _FILES[kind]:
        raise DataError(f"processing.tokenizer_params.{key} is not for {kind}. {suggestion(key, _FILES[kind])}")
    texts = [_file_text(key, params.get(key)) for key in _FILES[kind]]
    reference = _gpt2(*texts) if kind == "gpt2tokenizer" else HuggingFace(kind, texts[0], False)
    reference.eos = reference.token_id(_END)
    names = {"eos_token": _END, "pad_token": "<|padding|>"}
    reference.named_tokens = {name: text for name, text in names.items() if text in reference.specials}
    return reference


def _file_text(key: str, path: object) -> str:
    if not isinstance(path, str):
        raise DataError(f"processing.tokenizer_params.{key} is missing. Give the file's path.")
    try:
        return Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise DataError(f"processing.tokenizer_params.{key}: {path} cannot be read ({error}).") from None


def _gpt2(encoder: str, merges: str) -> HuggingFace:
    pairs = [tuple(line.split()) for line in merges.split("\n") if line.strip() and not line.startswith("#version")]
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    try:
        vocabulary = dict(json.loads(encoder))
        model = {"type": "BPE", "vocab": vocabulary, "merges": pairs}
        definition = json.dumps({"version": "1.0", "pre_tokenizer": bytewise, "decoder": bytewise, "model": model})
        added = {vocabulary[_END]: AddedToken(_END, special=True)} if _END in vocabulary else {}
        return HuggingFace("gpt2tokenizer", with_added_tokens(definition, added), False)
    except (DataError, TypeError, ValueError) as error:
        raise DataError(
            "processing.tokenizer_params: encoder_file should be the JSON vocabulary, and vocab_file the merges that"
            f" go with it ({error})."
        ) from None

"""Checks our masks against a folder of real chat templates, such as `trl/chat_templates` in TRL's wheel.

    python -m benchmarks.chat_templates FOLDER [-v]

`NAME_training.jinja` is `NAME.jinja` with generation tags. We get a template with no tags; `transformers` gets the
tagged twin. Each template's markers are special tokens, over bytes, so that a mask is exact to the character.
"""

import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lm_dataloader.encoding.encoder import Encoder
from lm_dataloader.encoding.options import Options
from lm_dataloader.errors import DataError
from lm_dataloader.records.objects import object_chunks
from tests.chats import says

TAGS = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
MARKERS = re.compile(r"<[|｜/a-z_][^<>\s'\"{}\\]*>|\[/?[A-Z_]+\]")

CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "brew", "arguments": {"cups": 2, "kind": "tea"}}}
PARAMETERS = {"type": "object", "properties": {"cups": {"type": "integer", "description": "How many"}}}
TOOLS = [{"type": "function", "function": {"name": "brew", "description": "Brews", "parameters": PARAMETERS}}]
EXCHANGES = [
    says("user", "Name a tree."),
    says("assistant", "Oak."),
    says("user", "Oak. "),
    says("assistant", "Élm\n2"),
]
CHATS = {
    "plain": {"messages": EXCHANGES},
    "system": {"messages": [says("system", "Be brief."), *EXCHANGES]},
    "reasoning": {"messages": [*EXCHANGES[:3], says("assistant", "Elm.", reasoning_content="Not oak again.")]},
    "tools": {
        "tools": TOOLS,
        "messages": [
            says("user", "Tea, please."),
            says("assistant", "", tool_calls=[CALL]),
            says("tool", "Poured.", tool_call_id="abc123xyz", name="brew"),
            says("assistant", "Here it is."),
        ],
    },
}


def tokenizer_for(source):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: id for id, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(MARKERS.findall(source))))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def theirs(tokenizer, source, row):
    """Ids and mask, with content as text or else as parts; None where the template drops a reply or refuses."""
    as_parts = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in row["messages"]]
    for messages in (row["messages"], as_parts):
        try:
            result = tokenizer.apply_chat_template(
                messages, row.get("tools"), chat_template=source, return_assistant_tokens_mask=bool(TAGS.search(source))
            )
        except Exception:
            continue
        if row["messages"][-1]["content"] in tokenizer.decode(result["input_ids"]):
            return result["input_ids"], result.get("assistant_masks")
    return None


def shown(tokenizer, ids, mask):
    """The text with «trained parts» marked. White space at their edges is left outside, where twins differ."""
    runs = np.split(np.arange(len(ids)), np.flatnonzero(np.diff(np.asarray(mask, bool))) + 1)
    parts = [(tokenizer.decode([ids[place] for place in run]), mask[run[0]]) for run in runs]
    text = "".join(f"«{part}»" if trained else part for part, trained in parts)
    return re.sub(r"«(\s*)", r"\1«", re.sub(r"(\s*)»", r"»\1", re.sub(r"»(\s*)«", r"\1", text)))


def compare(tokenizer, source, twin, row):
    """A verdict, and what to show of it."""
    if (expected := theirs(tokenizer, source, row)) is None:
        return "transformers refuses", ""
    encoder = Encoder(tokenizer, Options(messages_key="messages", chat_template=source, engine="reference"))
    try:
        documents = encoder.encode(next(object_chunks([row], None))).batch
    except DataError as error:
        return "we refuse", str(error)
    ids = documents.tokens.tolist()
    if ids != expected[0]:
        return "IDS DIFFER", f"{tokenizer.decode(ids)!r}\n{tokenizer.decode(expected[0])!r}"
    tagged = twin and theirs(tokenizer, twin, row)
    if not tagged or tagged[0] != ids:
        return "same ids, no twin with those ids", ""
    ours, right = shown(tokenizer, ids, documents.token_columns["weights"]), shown(tokenizer, *tagged)
    start = max(min(ours.find("«"), right.find("«")) - 30, 0)
    return ("masks agree", "") if ours == right else ("masks differ", f"{ours[start:]!r}\n{right[start:]!r}")


def main(folder, verbose):
    counts = Counter()
    for path in sorted(Path(folder).glob("*.jinja")):
        source = path.read_text("utf-8")
        is_twin = path.stem.endswith("_training")
        twin_path = path if is_twin else path.with_stem(f"{path.stem}_training")
        twin = twin_path.read_text("utf-8") if twin_path.exists() else None
        tokenizer = tokenizer_for(source + (twin or ""))
        untagged = TAGS.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
        cases = {"twins, untagged": untagged, "twins, tagged": source} if is_twin else {"originals": untagged}
        for group, template in cases.items():
            for name, row in CHATS.items():
                verdict, detail = compare(tokenizer, template, twin, row)
                counts[group, name, verdict] += 1
                if verbose and detail:
                    print(f"## {path.stem} ({group}), {name}: {verdict}\n{detail}")
    for (group, name, verdict), count in sorted(counts.items()):
        print(f"{group:16} {name:10} {verdict:34} {count}")


if __name__ == "__main__":
    main(sys.argv[1], "-v" in sys.argv)

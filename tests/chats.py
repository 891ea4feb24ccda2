"""Chats and templates for the fine-tuning tests."""

import json
from itertools import groupby

PAIRS = {"prompt_key": "prompt", "completion_key": "completion"}
TURN = "{{ '<|start|>' + m.role + '\\n' }}"
PLAIN = "{{ bos_token }}{% for m in messages %}" + TURN + "{{ m.content + '<stop>\\n' }}{% endfor %}"
PROMPT = "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"
PLAIN += PROMPT
TRIMMING = PLAIN.replace("m.content", "m.content|trim")
TAGGED = PLAIN.replace(
    "{{ m.content + '<stop>\\n' }}",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content + '<stop>' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<stop>' }}{% endif %}{{ '\\n' }}",
)
# Only the last reply has its reasoning, which may come in a field or inside the text.
AGENT = (
    "{% if tools %}{{ tools|tojson }}{% endif %}{% for m in messages %}" + TURN + "{% set text = m.content or '' %}"
    "{% if m.role == 'assistant' %}{% set why = m.reasoning_content or '' %}{% if '</think>' in text %}"
    "{% set why = text.split('</think>')[0].split('<think>')[-1] %}{% set text = text.split('</think>')[-1] %}"
    "{% endif %}{% if loop.last %}<think>{{ why }}</think>{% endif %}{% endif %}{{ text }}"
    "{% for call in m.tool_calls %}<call>{{ call.function|tojson }}</call>{% endfor %}{{ '<stop>\\n' }}{% endfor %}"
) + PROMPT


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def chat(*texts):
    return [says(("user", "assistant")[number % 2], text) for number, text in enumerate(texts)]


def write_rows(path, rows):
    path.unlink(missing_ok=True)  # An earlier Loader may still be reading ahead in a map of the old file.
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def chat_tokenizer(folder, template=PLAIN):
    """A `transformers` tokenizer whose turns end with <stop>, though its EOS is </s>."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, bos_token="<s>")
    tokenizer.add_tokens(["<|start|>", "<stop>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def trained_texts(tokenizer, ids, weights):
    """Each run of tokens with one weight above 0: its text, and the weight too unless that is 1."""
    runs = groupby(zip(ids.tolist(), weights.tolist(), strict=True), lambda pair: float(pair[1]))
    texts = [(tokenizer.decode([id for id, _ in run]), weight) for weight, run in runs if weight]
    return [text if weight == 1 else (text, weight) for text, weight in texts]

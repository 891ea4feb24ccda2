"""Write the made-up data that the README and the guides use into ./data.

python examples/make_data.py

The text comes from a few templates, so that a tiny model learns it in seconds.
"""

import json
import random
import sys
from pathlib import Path

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

WORDS = {
    "science": ("chemist student doctor pilot", "measures heats weighs tests", "sample crystal metal water"),
    "news": ("mayor council judge reporter", "opens closes visits sells", "bridge school harbour market"),
    "cooking": ("baker cook farmer waiter", "slices bakes salts serves", "bread onion fish apple"),
}
TIMES = ["at dawn", "at noon", "at night", "every day", "in spring", "in winter"]
QUIZ = [
    {"question": "Which metal is liquid in a warm room and was once used to fill thermometers?", "answer": "Mercury"},
    {
        "question": "Which gas do green leaves take from the air when the sun shines on them?",
        "answer": "Carbon dioxide",
    },
]
rng = random.Random(0)


def sentence(domain: str) -> str:
    who, does, what = (rng.choice(words.split()) for words in WORDS[domain])
    return f"The {who} {does} the {what} {rng.choice(TIMES)}."


def page(site: int) -> dict:
    domain = list(WORDS)[site % 3]
    text = " ".join(sentence(domain) for _ in range(rng.randint(4, 12)))
    return {"text": text, "quality": round(rng.random(), 3), "meta": {"domain": domain, "site": f"site{site}.example"}}


def function() -> dict:
    name, sign = rng.choice([("add", "+"), ("subtract", "-"), ("multiply", "*")])
    number = rng.randint(2, 999)
    return {"text": f"def {name}_{number}(x):\n    return x {sign} {number}\n"}


def exchange() -> dict:
    a, b = rng.randint(1, 50), rng.randint(1, 50)
    return {
        "prompt": [{"role": "user", "content": f"What is {a} plus {b}?"}],
        "chosen": [{"role": "assistant", "content": f"{a} plus {b} is {a + b}."}],
        "rejected": [{"role": "assistant", "content": rng.choice(["I cannot say.", f"It is {a + b + 1}."])}],
    }


def write(name: str, records: list[dict]) -> None:
    path = Path("data", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = "".join(json.dumps(record) + "\n" for record in records).encode()
    path.write_bytes(zstd.compress(lines) if path.suffix == ".zst" else lines)
    print(f"{path.as_posix()}: {len(records):,} records")


# As in a real crawl, a site's pages lie together, and some pages should not be trained on.
crawl = [page(number // 40) for number in range(4000)]
for number in range(5):
    crawl[3000 + number]["text"] = crawl[number]["text"]
crawl[700]["text"] = "Buy now! " * 60
crawl[2500]["text"] += f" {QUIZ[0]['question']} {QUIZ[0]['answer']}."
crawl[1234]["text"] = rng.randbytes(200).hex().upper()

write("crawl/0.jsonl.zst", crawl[:2000])
write("crawl/1.jsonl.zst", crawl[2000:])
write("code.jsonl", [function() for _ in range(4000)])
write("benchmarks/quiz.jsonl", QUIZ)
write("pairs.jsonl", [exchange() for _ in range(200)])
turns = [[exchange() for _ in range(rng.randint(1, 3))] for _ in range(400)]
write("chats.jsonl", [{"messages": [m for turn in chat for m in turn["prompt"] + turn["chosen"]]} for chat in turns])

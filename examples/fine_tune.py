"""Fine-tunes a tiny model on a few chats. It downloads nothing.

python examples/fine_tune.py
"""

import tempfile

from tiny import SEQ_LENGTH, tiny_model
from transformers import TrainingArguments

import lm_dataloader as lmdl
from lm_dataloader.loader.trainer import Trainer

# A real model's tokenizer brings its own template. Neither needs generation tags.
TEMPLATE = "{% for message in messages %}{{ message.role[0] }}: {{ message.content }}{{ eos_token }}{% endfor %}"
CAPITALS = {"France": "Paris", "Peru": "Lima", "Ghana": "Accra", "Nepal": "Kathmandu", "Fiji": "Suva"}


def exchange(country: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"{country}?"}, {"role": "assistant", "content": f"{CAPITALS[country]}."}]


rows = ({"messages": exchange(one) + exchange(other)} for one in CAPITALS for other in CAPITALS if one != other)
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    chats = lmdl.encode(rows, f"{folder}/chats.lmd", tokenizer="bytes", messages_key="messages", chat_template=TEMPLATE)
    trained = chats[0][chats.weights(0) > 0]
    print("trained on:", repr("".join("<|end|>" if id == 256 else chr(id) for id in trained)))

    dataset = lmdl.LMDataset(chats, SEQ_LENGTH)
    settings = TrainingArguments(folder, max_steps=20, learning_rate=1e-2, logging_steps=5, use_cpu=True)
    Trainer(tiny_model(dataset), settings, train_dataset=dataset).train()

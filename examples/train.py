"""Train a tiny model on the CPU, and watch its validation loss fall.

python examples/train.py STORE
"""

import sys

import torch
from tiny import SEQ_LENGTH, tiny_model

import lm_dataloader as lmdl

train, validation = lmdl.open_corpus(sys.argv[1]).split([0.9, 0.1])
dataset = lmdl.LMDataset(train, SEQ_LENGTH, num_samples=60 * 8)
model = tiny_model(dataset)
loader = lmdl.Loader(dataset, batch_size=8, model=model)
validation_loader = lmdl.Loader(lmdl.LMDataset(validation, SEQ_LENGTH), batch_size=8, evaluation=True, model=model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


@torch.no_grad()
def report() -> None:
    loss = targets = 0
    for batch in validation_loader:
        loss += model(**batch).loss.item() * validation_loader.num_targets()
        targets += validation_loader.num_targets()
    print(f"step {loader.step}: validation loss {loss / targets:.3f}")


report()
for batch in loader:
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if loader.step % 20 == 0:
        report()

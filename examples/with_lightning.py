"""Lightning on two processes, with gradient accumulation, a schedule and resume. It runs under torchrun too.

python examples/with_lightning.py STORE CHECKPOINT
"""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tiny import SEQ_LENGTH, arguments, tiny_model

import lm_dataloader as lmdl
from lm_dataloader.loader.lightning import LoaderCallback

args = arguments()
dataset = lmdl.LMDataset(args.store, SEQ_LENGTH, mode="fit")
loader = lmdl.Loader(dataset, batch_size=2, global_batch_size=8)


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = tiny_model(dataset)

    def training_step(self, batch: dict) -> torch.Tensor:
        # Every target of the step weighs the same. Lightning takes the mean over ranks and batches.
        batch["num_items_in_batch"] = loader.num_targets() / (loader.world_size * loader.accumulation_steps)
        return self.model(**batch).loss

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    max_epochs=100,
    max_steps=args.steps,
    logger=False,
    callbacks=[
        LoaderCallback(),  # It also sets accumulate_grad_batches, and has the Loader try the model.
        ModelCheckpoint(args.checkpoint, "last", every_n_train_steps=1, enable_version_counter=False),
    ],
)
file = args.checkpoint / "last.ckpt"
trainer.fit(Module(), loader, ckpt_path=file if file.exists() else None)

"""TRL's DPOTrainer with LoRA on preference pairs, and `resume_from_checkpoint`.

torchrun --nproc-per-node 2 examples/with_dpo.py STORE CHECKPOINT
"""

from peft import LoraConfig
from tiny import SEQ_LENGTH, arguments, tiny_model
from transformers import ByT5Tokenizer
from transformers.trainer_utils import get_last_checkpoint
from trl import DPOConfig

import lm_dataloader as lmdl
from lm_dataloader.loader.trainer import DPOTrainer

args = arguments()
settings = DPOConfig(
    str(args.checkpoint),
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    max_steps=args.steps,
    learning_rate=1e-2,
    use_cpu=True,
    bf16=False,
)

dataset = lmdl.LMDataset(args.store, SEQ_LENGTH)  # Encoded with --chosen-key and --rejected-key.
trainer = DPOTrainer(
    tiny_model(dataset),
    args=settings,
    train_dataset=dataset,
    processing_class=ByT5Tokenizer(),  # TRL wants a tokenizer to save with the model. A pretrained model has its own.
    peft_config=LoraConfig(task_type="CAUSAL_LM"),  # The reference is the model without its adapter.
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.checkpoint))
trainer.accelerator.wait_for_everyone()  # Closing gloo while it still tidies up after the last step can hang.
trainer.accelerator.end_training()

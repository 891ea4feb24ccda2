"""Our DPOTrainer and RewardTrainer, against TRL's own on the raw file.

Run under torchrun, it takes each through an epoch: test_pair_trainers.py FOLDER
"""

import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import datasets
import numpy as np
import pytest
import transformers
import trl
from tokenizers import Tokenizer, models
from trainers import assert_same_weights, logged, make_model, make_trainer

import lm_dataloader as lmdl
from lm_dataloader.loader import trainer as ours

KINDS = ["DPOTrainer", "RewardTrainer"]
KEYS = {"prompt_key": "prompt", "chosen_key": "chosen", "rejected_key": "rejected"}
COUNT = 7


def tokenizer():
    backend = Tokenizer(models.BPE({text: id for id, text in enumerate([*"abcdefgh", "<end>", "<pad>"])}, []))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<pad>")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("pairs"), np.random.default_rng(0)
    with open(folder / "pairs.jsonl", "w") as file:
        for _ in range(COUNT):
            texts = ("".join(rng.choice(list("abcdefgh"), rng.integers(2, 9))) for _ in KEYS)
            print(json.dumps(dict(zip(KEYS.values(), texts, strict=True), margin=rng.random())), file=file)
    lmdl.encode(folder / "pairs.jsonl", folder / "pairs.lmd", tokenizer=tokenizer(), columns=["margin"], **KEYS)
    return folder


def raw(folder):
    return datasets.Dataset.from_list([json.loads(line) for line in (folder / "pairs.jsonl").read_text().splitlines()])


def stored(folder, **options):
    return lmdl.LMDataset(folder / "pairs.lmd", 32, **options)


def build(library, kind, folder, dataset, size, **settings):
    plain = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    plain |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}
    plain |= {"per_device_train_batch_size": size, "per_device_eval_batch_size": size, "num_train_epochs": 1}
    plain |= {"train_sampling_strategy": "sequential"}
    if kind == "DPOTrainer":  # With a reference that is the model, every first loss would be log 2.
        models = make_model(), make_model(initializer_range=0.2)
        args = trl.DPOConfig(
            str(folder / kind), **plain | {"loss_type": ["sigmoid", "ipo"], "loss_weights": [1, 0.01]} | settings
        )
    else:
        models = (transformers.AutoModelForSequenceClassification.from_config(make_model(num_labels=1).config),)
        args = trl.RewardConfig(str(folder / kind), **plain | {"center_rewards_coefficient": 0.1} | settings)
    return getattr(library, kind)(*models, args, train_dataset=dataset, processing_class=tokenizer())


def scores(entry):
    return {name: value for name, value in entry.items() if not name.endswith(("second", "time", "epoch"))}


def evaluate_and_train(trainer, dataset):
    before = scores(trainer.evaluate(dataset))
    trainer.train()
    return [before, *(scores(entry) for entry in trainer.state.log_history if "loss" in entry)]


def assert_same_logs(found, wanted):
    assert len(found) == len(wanted)
    for own, theirs in zip(found, wanted, strict=True):
        assert own == pytest.approx(theirs, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_each_step_is_that_of_trl_though_the_last_has_filler(kind, folder):
    theirs, own = build(trl, kind, folder, raw(folder), 4), build(ours, kind, folder, stored(folder, shuffle=False), 4)
    theirs.train()
    own.train()
    assert len(logged(own)) == 2
    assert_same_logs(*([scores(entry) for entry in t.state.log_history[:2]] for t in (own, theirs)))
    assert_same_weights(own.model, theirs.model)


@pytest.mark.parametrize("kind", KINDS)
def test_small_batches_and_filler_give_what_one_whole_batch_gives_trl(kind, folder):
    theirs = build(trl, kind, folder, raw(folder), COUNT)
    own = build(ours, kind, folder, stored(folder), 3, gradient_accumulation_steps=4)
    assert_same_logs(evaluate_and_train(own, stored(folder)), evaluate_and_train(theirs, raw(folder)))
    assert_same_weights(own.model, theirs.model)


@pytest.mark.skipif(sys.platform != "linux", reason="It needs gloo.")
def test_two_ranks_give_what_one_whole_batch_gives_trl(folder):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", __file__, folder]
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"PYTHONPATH": path})
    for kind in KINDS:
        wanted = evaluate_and_train(build(trl, kind, folder, raw(folder), COUNT, num_train_epochs=2), raw(folder))
        assert_same_logs(json.loads((folder / f"{kind}.json").read_text()), wanted)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_ends_with_the_same_weights(kind, folder):
    whole = build(ours, kind, folder, stored(folder), 2, max_steps=6, save_strategy="steps", save_steps=3)
    whole.train()
    resumed = build(ours, kind, folder, stored(folder), 1, max_steps=6, gradient_accumulation_steps=2)
    resumed.train(resume_from_checkpoint=str(folder / kind / "checkpoint-3"))
    assert logged(resumed) == pytest.approx(logged(whole), rel=1e-4)
    assert_same_weights(resumed.model, whole.model)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("DPOTrainer", "precompute_ref_log_probs", True),
        ("DPOTrainer", "padding_free", True),
        ("DPOTrainer", "max_length", 16),
        ("RewardTrainer", "max_length", 16),
        ("RewardTrainer", "chat_template_path", "other.jinja"),
        ("RewardTrainer", "eos_token", "<pad>"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(kind, name, value, folder):
    with pytest.raises(ValueError, match=name):
        build(ours, kind, folder, stored(folder), 2, **{name: value})


def test_data_of_another_kind_is_refused(folder, tmp_path):
    text = lmdl.encode(iter(["abc" * 20]), tmp_path / "text", tokenizer=tokenizer())
    with pytest.raises(ValueError, match="needs preference pairs"):
        build(ours, "DPOTrainer", folder, lmdl.LMDataset(text, 8), 2)
    with pytest.raises(ValueError, match="holds preference pairs"):
        make_trainer("Trainer", make_model(), tmp_path, stored(folder))


def test_the_example(tmp_path, monkeypatch):
    examples = Path(__file__).parents[2] / "examples"
    rows = [{"prompt": f"{n}+1=", "chosen": str(n + 1), "rejected": str(n)} for n in range(20)]
    pairs = lmdl.encode(rows, tmp_path / "sums", tokenizer="bytes", **KEYS)
    monkeypatch.syspath_prepend(examples)
    for steps in (2, 3):
        monkeypatch.setattr(sys, "argv", ["with_dpo.py", str(pairs.path), str(tmp_path / "run"), f"--steps={steps}"])
        trainer = runpy.run_path(str(examples / "with_dpo.py"))["trainer"]
    assert (trainer.state.global_step, trainer.loader.step) == (3, 3)


if __name__ == "__main__":
    place = Path(sys.argv[1])
    for name in KINDS:  # Of a step's four batches, one is partly filler and one wholly.
        trainer = build(ours, name, place, stored(place), 3, gradient_accumulation_steps=2, num_train_epochs=2)
        logs = evaluate_and_train(trainer, stored(place))
        if trainer.is_world_process_zero():
            (place / f"{name}.json").write_text(json.dumps(logs))
        trainer.accelerator.wait_for_everyone()
    time.sleep(1)  # Gloo's threads abort the process if Python shuts down while they tidy up.

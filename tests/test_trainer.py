"""The transformers Trainer, in one process."""

import numpy as np
import pytest
from stores import numbered, write_store
from texts import ROOT

import lm_dataloader as lmdl
from lm_dataloader.corpus.meta import TokenizerInfo


@pytest.fixture
def store(tmp_path):
    """It fills 35 rows of 64."""
    documents = numbered([40, 20] * 35)
    return write_store(tmp_path / "a", documents, tokenizer=TokenizerInfo("numbers", vocab_size=2200))


def model_for(store, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from tiny import tiny_model

    return tiny_model(store)


def test_either_trainer_takes_a_dataset_for_training_and_evaluation(tmp_path, store, monkeypatch):
    import transformers

    from lm_dataloader.loader.trainer import Trainer

    settings = transformers.TrainingArguments(str(tmp_path), max_steps=2, use_cpu=True, disable_tqdm=True)
    for kind, mode in ((transformers.Trainer, "fit"), (Trainer, "pack")):
        dataset = lmdl.LMDataset(store, 64, mode=mode)
        trainer = kind(model_for(store, monkeypatch), settings, train_dataset=dataset, eval_dataset=dataset)
        assert trainer.train().training_loss == pytest.approx(np.log(2200), rel=0.02)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(np.log(2200), rel=0.02)
        if kind is not Trainer:
            with pytest.raises(lmdl.DataError, match="no data position"):
                Trainer(trainer.model, settings, train_dataset=dataset).train(resume_from_checkpoint=True)


def test_the_trainer_resumes_at_another_batch_size(tmp_path, store, monkeypatch):
    import transformers

    from lm_dataloader.loader.trainer import Trainer

    dataset, seen = lmdl.LMDataset(store, 64, mode="fit"), []
    for batch_size, steps, resume in ((2, 6, None), (10, 10, True)):
        model = model_for(store, monkeypatch)
        model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.extend(ids[0][:, 0].tolist()))
        options = {"per_device_train_batch_size": batch_size, "max_steps": steps, "use_cpu": True}
        Trainer(model, transformers.TrainingArguments(str(tmp_path), **options), train_dataset=dataset).train(resume)
    rows = [item["input_ids"][0] for item in lmdl.LMDataset(store, 64, 45, mode="fit")]
    assert [first for first in seen if first] == rows

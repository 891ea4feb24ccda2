"""The stock Trainer of transformers, given our items, is right or refuses."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from trainers import LENGTH, SIZES, encode_chats, loss_alone, make_model, make_tokenizer, make_trainer

import lm_dataloader as lmdl


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return encode_chats(tmp_path_factory.mktemp("stock") / "chats")


def first_loss(model, folder, dataset, settings=(), **options):
    settings = {"per_device_train_batch_size": len(dataset), "max_steps": 1, **dict(settings)}
    return make_trainer(transformers.Trainer, model, folder, dataset, settings, **options).train().training_loss


@pytest.mark.parametrize(
    ("mode", "settings"),
    [("pad", {}), ("fit", {}), ("fit", {"remove_unused_columns": False}), ("fit", {"dataloader_num_workers": 1})],
)
@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_every_target_is_trained_as_in_the_chats_alone(mode, settings, with_tokenizer, tmp_path, chats):
    dataset, tokenizer = lmdl.LMDataset(chats, LENGTH, mode=mode), make_tokenizer() if with_tokenizer else None
    loss = first_loss(make_model(), tmp_path, dataset, settings, processing_class=tokenizer)
    assert loss == pytest.approx(loss_alone(make_model(), chats), rel=1e-5)


def test_a_subset_of_a_dataset_is_right_too(tmp_path, chats):
    dataset = lmdl.LMDataset(chats, LENGTH)
    loss = first_loss(make_model(), tmp_path, torch.utils.data.Subset(dataset, range(len(dataset))))
    assert loss == pytest.approx(loss_alone(make_model(), chats), rel=1e-5)


def test_a_stream_is_right_too(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a few words"}\n{"text": "and some more, to fill the row"}\n' * 4)
    stream = lmdl.LMStream(tmp_path / "a.jsonl", LENGTH, tokenizer="bytes", mode="fit")
    trainer = make_trainer(transformers.Trainer, make_model(), tmp_path, stream, {"max_steps": 1})
    expected = make_model()(**lmdl.Loader(stream, 8).batch(0)).loss.item()
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


def by_cumulative_lengths(module, query, key, value, mask, cu_seq_lens_q=None, **options):
    """As FlashAttention above batch size 1, it knows of no boundaries but those in the cumulative lengths."""
    rows, _, length, _ = query.shape
    visible = torch.ones(rows, 1, length, length, dtype=torch.bool).tril()
    if cu_seq_lens_q is not None:
        documents = torch.bucketize(torch.arange(rows * length), cu_seq_lens_q, right=True).view(rows, 1, length)
        visible &= documents[..., None] == documents[..., None, :]
    return scaled_dot_product_attention(query, key, value, visible).transpose(1, 2), None


def varlen_model():
    transformers.AttentionInterface.register("by_lengths", by_cumulative_lengths)
    model = make_model()
    model.set_attn_implementation("by_lengths")
    return model


def test_attention_that_needs_cumulative_lengths_gets_them(tmp_path, chats):
    loss = first_loss(varlen_model(), tmp_path, lmdl.LMDataset(chats, LENGTH))
    assert loss == pytest.approx(loss_alone(make_model(), chats), rel=1e-5)


def test_under_data_parallel_only_positions_mark_the_boundaries(tmp_path, chats, monkeypatch):
    def first_batch(model):
        trainer = make_trainer(transformers.Trainer, model, tmp_path, lmdl.LMDataset(chats, LENGTH))
        return trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))

    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    assert first_batch(make_model()).keys() == {"input_ids", "labels", "shift_labels", "position_ids", "use_cache"}
    with pytest.raises(ValueError, match="torchrun"):
        first_batch(varlen_model())


def test_a_model_that_leaks_is_refused_and_can_take_padded_rows(tmp_path, chats):
    with pytest.raises(ValueError, match="mode='pad'"):
        first_loss(make_model("bloom"), tmp_path, lmdl.LMDataset(chats, LENGTH))
    loss = first_loss(make_model("bloom"), tmp_path, lmdl.LMDataset(chats, LENGTH, mode="pad"))
    assert loss == pytest.approx(loss_alone(make_model("bloom"), chats), rel=1e-5)


def test_label_smoothing_is_refused_where_it_would_lose_a_target(tmp_path, chats):
    smoothing = {"label_smoothing_factor": 0.2}
    with pytest.raises(ValueError, match="last target"):
        first_loss(make_model(), tmp_path, lmdl.LMDataset(chats, LENGTH), smoothing)
    loss = first_loss(make_model(), tmp_path, lmdl.LMDataset(chats, LENGTH + 1), smoothing)
    assert loss == pytest.approx(loss_alone(make_model(), chats, label_smoothing=0.2), rel=1e-5)


@pytest.mark.parametrize("mode", ["fit", "pad"])
def test_a_collator_that_would_train_the_prompts_is_refused(mode, tmp_path, chats):
    collator = transformers.DataCollatorForLanguageModeling(make_tokenizer(), mlm=False)
    with pytest.raises(ValueError, match="data_collator"):
        first_loss(make_model(), tmp_path, lmdl.LMDataset(chats, LENGTH, mode=mode), data_collator=collator)


def test_a_masked_model_needs_its_collator(tmp_path):
    store = lmdl.encode(iter(["some plain text " * 20]), tmp_path / "text", tokenizer="bytes")
    dataset, tokenizer, seen = lmdl.LMDataset(store, LENGTH).with_format("hf"), make_tokenizer(), []
    tokenizer.mask_token = "255"
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, num_attention_heads=2))
    with pytest.raises(ValueError, match="copy its input"):
        first_loss(model, tmp_path, dataset)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.extend(ids[0].flatten().tolist()))
    first_loss(model, tmp_path, dataset, data_collator=transformers.DataCollatorForLanguageModeling(tokenizer))
    assert 255 in seen


def test_trls_stock_class_refuses_our_datasets(tmp_path, chats):
    import trl

    with pytest.raises(TypeError, match="LMDataset"):
        make_trainer(trl.SFTTrainer, make_model(), tmp_path, lmdl.LMDataset(chats, LENGTH))


def test_pad_adds_no_mask_to_packed_items_and_says_so_once(chats, caplog):
    collate, items = transformers.DataCollatorWithPadding(make_tokenizer()), list(lmdl.LMDataset(chats, LENGTH))
    assert "attention_mask" in collate([{"input_ids": [1, 2]}, {"input_ids": [1]}])
    assert "tokenizer.pad" not in caplog.text
    assert "attention_mask" not in collate(items[:2]) and "attention_mask" not in collate(items[2:])
    assert caplog.text.count("tokenizer.pad adds no attention_mask") == 1


LATE_IMPORT = """
import sys
import lm_dataloader as lmdl

first, second = (lmdl.LMDataset("ids.npy", 8, mode="fit", eod_token=4) for _ in range(2))
assert not any("lm_dataloader" in type(finder).__module__ for finder in sys.meta_path)
assert "transformers" not in sys.modules

from transformers.trainer import Trainer
assert not hasattr(Trainer._prepare_inputs, "__wrapped__")
"""
STAND_IN = """
class Trainer:
    def __init__(self, train_dataset=()): len(train_dataset)
    def _get_dataloader(self, dataset): self._get_collator_with_removed_columns(), len(dataset)
    def _get_collator_with_removed_columns(self): ...
    def _prepare_inputs(self): ...
"""


def after_a_late_import(code, folder):
    np.save(folder / "ids.npy", np.arange(9, dtype=np.uint16))
    (folder / "transformers").mkdir()
    (folder / "transformers" / "__init__.py").touch()
    (folder / "transformers" / "trainer.py").write_text(STAND_IN)
    return subprocess.run([sys.executable, "-c", LATE_IMPORT + code], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("code", ["Trainer(first)", "Trainer(lmdl.BlendableDataset([first, second]))"])
def test_a_trainer_that_is_imported_after_the_dataset_is_made_is_wrapped(code, tmp_path):
    result = after_a_late_import(f"{code}._get_dataloader(second); Trainer._prepare_inputs.__wrapped__", tmp_path)
    assert not result.returncode, result.stderr


def test_a_trainer_that_meets_the_dataset_too_late_is_refused(tmp_path):
    assert "before the line that makes" in after_a_late_import("Trainer()._get_dataloader(first)", tmp_path).stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_flash_attention_above_batch_size_one(tmp_path, chats):
    pytest.importorskip("flash_attn")
    model = make_model().to("cuda", torch.bfloat16)
    expected = loss_alone(model, chats)
    model.set_attn_implementation("flash_attention_2")
    loss = first_loss(model, tmp_path, lmdl.LMDataset(chats, LENGTH), {"use_cpu": False, "bf16": True})
    assert loss == pytest.approx(expected, rel=5e-3)

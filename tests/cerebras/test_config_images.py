import numpy as np
import pytest
import texts
import yaml
from chats import write_rows
from configs import PUBLISHED_IMAGES, fields, published, write_config
from PIL import Image

import lm_dataloader as lmdl
from lm_dataloader.cli.main import main

CAPTIONS = {"image_key": "image", "caption_key": "caption"}
LLAVA = {"multi_turn_key": "m", "image_key": "image", "image_token": "<image>"}
ROW = {"image": "red.png", "caption": "21 22"}


def with_images(folder, rows, length, hook, kwargs, dataset=None, **changes):
    (folder / "images").mkdir(exist_ok=True)
    Image.new("RGB", (8, 4), (255, 0, 0)).save(folder / "images" / "red.png")
    dataset = {"is_multimodal": True, "num_patches": 3, "image_dir": str(folder / "images")} | (dataset or {})
    changes = {"image_data_size": [3, 2, 2]} | changes
    return write_config(folder, rows, length, hook, kwargs, dataset=dataset, **changes)


def llava(*values, image="red.png"):
    messages = [{"from": ("human", "gpt")[number % 2], "value": value} for number, value in enumerate(values)]
    return {"m": messages} | ({"image": image} if image else {})


def test_the_published_multimodal_config_runs(tmp_path, trained):
    path, eos = published(PUBLISHED_IMAGES, tmp_path, trained["gpt"])
    (tmp_path / "image_files").mkdir()
    for number in range(8):
        Image.new("RGB", (300, 200), (30 * number, 0, 0)).save(tmp_path / "image_files" / f"{number}.png")
    rows = [{"image": f"{number}.png", "caption": f"Picture {number}."} for number in range(8)]
    write_rows(tmp_path / "text_data" / "a.jsonl", rows)
    encode, seen = texts.library_encoder(trained["gpt"]), []
    for batch in lmdl.from_config(path):
        assert batch["image_data"].shape == (4, 1, 3, 224, 224) and batch["text_input_ids"].shape == (4, 256)
        assert (batch["text_input_ids"][:, :196] == eos).all() and batch["token_modality_idx"].sum() == 4 * 196
        for pixels, labels, mask in zip(batch["image_data"], batch["labels"], batch["loss_mask"], strict=True):
            seen.append(round((float(pixels[0, 0].mean()) * 0.26862954 + 0.48145466) * 255 / 30))
            assert labels[mask == 1].tolist() == [*encode(f"Picture {seen[-1]}."), eos]
    assert sorted(seen) == list(range(8))

    assert main(["encode", "--config", str(path), "-o", str(tmp_path / "a.lmd")]) == 0
    stored, live = lmdl.from_config(path, store=tmp_path / "a.lmd").batch(1), lmdl.from_config(path).batch(1)
    assert all(stored[name].equal(live[name]) for name in live)


@pytest.mark.parametrize(
    ("mode", "slots", "inputs", "labels", "trained"),
    [
        ("pretraining", [[0, 1, 2]], [21, 22, 0, 0], [21, 22, 2, 0, 0], [1, 1, 1, 0, 0]),
        ("finetuning", [[0, 1, 2], [7, 7, 7]], [3, 21, 22, 0], [3, 21, 22, 2, 0], [0, 1, 1, 1, 0]),
    ],
)
def test_captions(tmp_path, mode, slots, inputs, labels, trained):
    found = fields(
        with_images(tmp_path, [ROW], 7, f"{mode}_image_captions_hook", CAPTIONS, {"max_num_img": len(slots)})
    )
    assert np.shape(found.pop("image_data")) == (1, len(slots), 3, 2, 2)
    assert found == {
        "text_input_ids": [[0, 0, 0, *inputs]],
        "loss_mask": [[0, 0, *trained]],
        "labels": [[0, 0, *labels]],
        "key_padding_mask": [[0, 0, 0, *(id == 0 for id in inputs)]],
        "token_modality_idx": [[1, 1, 1, 0, 0, 0, 0]],
        "image_data_loc": [slots],
    }


def test_llava(tmp_path):
    rows = [llava("11 <image>\n", "21"), llava("12", "22", image=None)]
    found = fields(with_images(tmp_path, rows, 8, "finetuning_llava_hook", LLAVA))
    assert found["labels"] == [[0, 0, 0, 11, 2, 6, 21, 2], [12, 2, 6, 22, 2, 0, 0, 0]]
    assert found["loss_mask"] == [[0, 0, 0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0, 0, 0]]
    assert found["image_data_loc"] == [[[1, 2, 3]], [[8, 8, 8]]]
    rows = [llava("<image> 11", "21", "12", "22")]
    found = fields(with_images(tmp_path, rows, 9, "finetuning_llava_hook_prompt_completion", LLAVA | {"phase": 1}))
    assert found["labels"] == [[0, 0, 3, 21, 2, 12, 3, 22, 2]]
    assert found["loss_mask"] == [[0, 0, 0, 1, 1, 0, 0, 1, 1]]


@pytest.mark.parametrize("hook", ["finetuning_llava_hook", "finetuning_llava_hook_prompt_completion"])
def test_truncation_keeps_the_image_whole(tmp_path, hook):
    dataset = {"truncate_to_msl": {"max_turn_length": 1}}
    found = fields(with_images(tmp_path, [llava("<image> 11 12 13 14 15", "21")], 8, hook, LLAVA, dataset))
    is_chat = hook == "finetuning_llava_hook"
    assert found["text_input_ids"] == [[5, 0, 0, 0, 15, 2, 6, 21] if is_chat else [0, 0, 0, 13, 14, 15, 3, 21]]
    assert found["loss_mask"] == [[0] * 6 + [1, 1]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (llava("<image><image>", "21"), "only once"),
        (llava("11", "<image>"), "only once"),
        (llava("11", "21"), "no message has"),
        (llava("<image>", "21", image="gone.png"), "gone.png"),
        (llava("<image>", "21", image="../rows.jsonl"), "outside image_dir"),
    ],
)
def test_a_bad_row_is_named_or_counted(tmp_path, row, message):
    path = with_images(tmp_path, [llava("<image>", "21"), row], 8, "finetuning_llava_hook", LLAVA)
    with pytest.raises(lmdl.DataError, match=f"line 2: .*{message}"):
        lmdl.from_config(path)
    assert len(lmdl.from_config(path, skip_bad=True)) == 1


def test_transforms_and_filler(tmp_path):
    steps = [
        {"name": "expand_to_square", "background_color": [0, 0, 1]},
        {"name": "resize", "size": 4, "interpolation": "nearest"},
        {"name": "center_crop", "size": [4, 2]},
        {"name": "to_tensor"},
        {"name": "normalize", "mean": [0.5] * 3, "std": [0.5] * 3},
    ]
    arguments = tmp_path, [ROW], 7, "pretraining_image_captions_hook", CAPTIONS
    found = fields(with_images(*arguments, transforms=steps, image_data_size=[3, 4, 2], batch_size=2), "eval_input")
    picture, filler = np.array(found["image_data"])[:, 0]
    assert picture[:, :, 0].tolist() == [[-1, 1, 1, -1], [-1] * 4, [1, -1, -1, 1]]
    assert (filler == -1).all() and not any(found["loss_mask"][1])
    for changes, message in (
        ({"transforms": steps}, "image_data_size"),
        ({"transforms": [{"name": "random_crop"}]}, "random_crop"),
        ({"dataset": {"use_vsl": True}}, "use_vsl is not supported with images"),
        ({"dataset": {"num_patches": 7}}, "no room"),
    ):
        with pytest.raises(lmdl.DataError, match=message):
            lmdl.from_config(with_images(*arguments, **changes))


def test_an_image_under_a_nested_key_is_not_lost(tmp_path):
    rows = [llava("11", "21", image=None) | {"meta": {"image": "red.png"}}]
    with pytest.raises(lmdl.DataError, match="has an image, but no message"):
        fields(with_images(tmp_path, rows, 8, "finetuning_llava_hook", LLAVA | {"image_key": "meta.image"}))


def test_all_splits_skip_a_damaged_image_or_none_does(tmp_path):
    rows = [{"image": "red.png", "caption": str(10 + number)} for number in range(40)]
    splits = {"train": {"split_fraction": 0.5}, "val": {"split_fraction": 0.5}}
    changes = {"setup": {"data_splits": splits}, "processing": {"UNSAFE_skip_jsonl_decoding_errors": True}}
    path = with_images(
        tmp_path, [ROW | {"image": "cut.png"}, *rows], 7, "pretraining_image_captions_hook", CAPTIONS, **changes
    )
    (tmp_path / "images" / "cut.png").write_bytes((tmp_path / "images" / "red.png").read_bytes()[:45])
    captions = [row[3] for section in ("train_input", "eval_input") for row in fields(path, section)["text_input_ids"]]
    assert sorted(captions) == list(range(10, 50))

    document = yaml.safe_load(path.read_text())
    strict = yaml.safe_load(path.read_text())["eval_input"]
    del strict["preprocessing"]["processing"]["UNSAFE_skip_jsonl_decoding_errors"]
    path.write_text(yaml.safe_dump(document | {"eval_input": strict}))
    with pytest.raises(lmdl.DataError, match=r"differ in processing\.UNSAFE"):
        lmdl.from_config(path)
    path.write_text(yaml.safe_dump(dict.fromkeys(document, strict)))
    with pytest.raises(lmdl.DataError, match="this Loader alone"):
        lmdl.from_config(path, skip_bad=True)

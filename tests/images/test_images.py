"""Images, against Pillow, `tokenizers` and a Hugging Face processor and model."""

import io
import json
import pickle
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from chats import write_rows
from PIL import Image, ImageOps
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import lm_dataloader as lmdl
from lm_dataloader.cli.main import main
from lm_dataloader.store.writer import StoreWriter

PLAIN = lmdl.ImageTransform(8, mean=(0, 0, 0), std=(1 / 255,) * 3)
END, PATCH, COUNT = 256, 259, 40


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """One token for each byte, and then the special ones."""
    vocabulary = {text: id for id, text in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|im_start|>", "<|im_end|>", "<image>"])
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))
    return str(folder)


def text_of(tokenizer, ids):
    return Tokenizer.from_file(f"{tokenizer}/tokenizer.json").decode([int(id) for id in ids], False)


def saved(picture, format="PNG", **settings):
    file = io.BytesIO()
    picture.save(file, format, **settings)
    return file.getvalue()


def noise(width, height, seed=0):
    small = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(small).resize((width, height), Image.BICUBIC)


@pytest.fixture
def data(tmp_path, tokenizer):
    """Caption n is "n=<n>", and its n % 3 + 1 images have the colours (n, 0, 0), (n, 1, 0) and so on."""
    (tmp_path / "pictures").mkdir()
    rows = []
    for n in range(COUNT):
        names = [f"{n}-{k}.png" for k in range(n % 3 + 1)]
        for k, name in enumerate(names):
            Image.new("RGB", (12, 9), (n, k, 0)).save(tmp_path / "pictures" / name)
        rows.append({"image": names if n % 3 else names[0], "caption": f"n={n}"})
    options = {"image_key": "image", "caption_key": "caption", "image_dir": tmp_path / "pictures", "num_patches": 4}
    return write_rows(tmp_path / "captions.jsonl", rows), options | {"tokenizer": tokenizer}


def captions(batches, tokenizer):
    """The numbers of the captions, having checked that each follows its own images and that only text is trained."""
    numbers = []
    for batch in batches:
        ids, mask = np.asarray(batch["input_ids"]), np.asarray(batch["image_mask"])
        assert np.array_equal(mask, ids == PATCH)
        assert (np.asarray(batch["labels"])[mask] == -100).all()
        assert PATCH not in np.asarray(batch["shift_labels"])
        colours = iter(np.asarray(batch.get("pixel_values", np.empty((0, 3, 8, 8))))[:, :2, 0, 0].round().tolist())
        for row in ids:
            for document in text_of(tokenizer, row).split("<|end|>"):
                if "n=" in document:
                    numbers.append(n := int(document.partition("n=")[2]))
                    assert document == "<image>" * 4 * (n % 3 + 1) + f"n={n}"
                    assert list(islice(colours, n % 3 + 1)) == [[n, k] for k in range(n % 3 + 1)]
        assert next(colours, None) is None
    return numbers


def sources(kind, data, tmp_path, **settings):
    path, options = data
    settings |= {"image_transform": PLAIN}
    if kind == "store":
        return lmdl.LMDataset(lmdl.encode(path, tmp_path / "store", **options), 48, **settings)
    return (lmdl.LMDataset if kind == "raw" else lmdl.LMStream)(path, 48, **options, **settings)


@pytest.mark.parametrize("mode", ["fit", "pad"])
@pytest.mark.parametrize("kind", ["store", "raw", "stream"])
def test_ranks_share_every_caption_with_its_images(kind, mode, data, tmp_path, tokenizer):
    dataset = sources(kind, data, tmp_path, mode=mode)
    loaders = [lmdl.Loader(dataset, 3, rank=rank, world_size=3) for rank in range(3)]
    numbers = [n for loader in loaders for n in captions(loader, tokenizer)]
    assert sorted(numbers) == list(range(COUNT)) != numbers


@pytest.mark.parametrize("kind", ["store", "raw", "stream"])
def test_resume_and_pickling(kind, data, tmp_path, tokenizer):
    dataset = sources(kind, data, tmp_path)
    loader = lmdl.Loader(dataset, 2)
    first = captions(islice(loader, 2), tokenizer)
    resumed = lmdl.Loader(pickle.loads(pickle.dumps(dataset)), 3)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    rest = captions(resumed, tokenizer)
    assert rest == captions(loader, tokenizer)
    assert sorted(first + rest) == list(range(COUNT))


def test_offline_and_on_the_fly_are_the_same(data, tmp_path):
    path, options = data
    stored, raw = (lmdl.Loader(sources(kind, data, tmp_path), 4) for kind in ("store", "raw"))
    assert stored.dataset.corpus.fingerprint == raw.dataset.corpus.fingerprint
    for ours, theirs in zip(stored, raw, strict=True):
        assert all(torch.equal(ours[name], theirs[name]) for name in ("input_ids", "shift_labels", "pixel_values"))
    assert stored.dataset.corpus.weights(0).tolist() == [0] * 4 + [1] * 4
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    main(["encode", str(path), "-o", str(tmp_path / "command"), *flags])
    assert lmdl.open_corpus(tmp_path / "command.lmd").fingerprint == raw.dataset.corpus.fingerprint


def test_split_merge_and_blend(data, tmp_path, tokenizer):
    path, options = data
    one, other = lmdl.encode(path, tmp_path / "store", **options).split([0.7, 0.3])
    text = lmdl.encode(iter(["words " * 30]), tmp_path / "text", tokenizer=tokenizer)
    merged = lmdl.merge_datasets([text, other.shuffle(1), text, one], tmp_path / "merged")
    for file in options["image_dir"].iterdir():
        file.unlink()
    loader = lmdl.Loader(lmdl.LMDataset(merged, 48, image_transform=PLAIN), 4)
    assert sorted(captions(loader, tokenizer)) == list(range(COUNT))

    with pytest.raises(ValueError, match="images cannot be cut"):
        lmdl.Loader(loader.dataset, 4, seq_length={0: 24, 8: 48})

    parts = [lmdl.LMDataset(part, 48, image_transform=PLAIN) for part in (one, other)]
    blend = lmdl.BlendableDataset([*parts, lmdl.LMDataset(text, 48)])
    assert sorted(captions(lmdl.Loader(blend, 1), tokenizer)) == list(range(COUNT))
    with pytest.raises(lmdl.DataError, match="different image transforms"):
        lmdl.BlendableDataset([parts[0], lmdl.LMDataset(other, 48)])


def test_stopped_and_divided_jobs_keep_their_images(data, tmp_path, tokenizer, monkeypatch, chunk_bytes, caplog):
    path, options = data
    chunk_bytes(300)
    monkeypatch.setattr("lm_dataloader.encoding.job._LEAST_SECONDS", 0)
    monkeypatch.setattr("lm_dataloader.encoding.job._MOST_SECONDS", 0)
    append = StoreWriter.append

    def stopping(writer, *piece):
        append(writer, *piece)
        if writer.documents > COUNT // 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoreWriter, "append", stopping)
        lmdl.encode(path, tmp_path / "stopped", **options)
    resumed = lmdl.encode(path, tmp_path / "stopped", **options)
    assert "carries on after" in caplog.text
    assert resumed.meta.checksums == lmdl.encode(path, tmp_path / "whole", **options).meta.checksums
    for shard in range(2):
        lmdl.encode(path, tmp_path / "parts", shard=(shard, 2), **options)
    loader = lmdl.Loader(lmdl.LMDataset(tmp_path / "parts.lmd", 48, image_transform=PLAIN), 4)
    assert sorted(captions(loader, tokenizer)) == list(range(COUNT))


def test_a_store_in_a_bucket(data, bucket, tokenizer):
    path, options = data
    store = lmdl.encode(path, f"{bucket.url}/captions.lmd", storage_options=bucket.options, **options)
    loader = lmdl.Loader(lmdl.LMDataset(store, 48, image_transform=PLAIN), 4)
    assert sorted(captions(loader, tokenizer)) == list(range(COUNT))


def test_bytes_in_parquet(data, tmp_path, tokenizer):
    path, options = data
    folder = options.pop("image_dir")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    for row in rows:
        row["image"] = [{"bytes": (folder / name).read_bytes(), "path": name} for name in np.ravel(row["image"])]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet", row_group_size=7)
    for kind in ("store", "raw", "stream"):
        loader = lmdl.Loader(sources(kind, (tmp_path / "rows.parquet", options), tmp_path), 4)
        assert sorted(captions(loader, tokenizer)) == list(range(COUNT))


def test_items_and_other_formats(data, tmp_path, tokenizer):
    dataset = sources("store", data, tmp_path)
    batches = torch.utils.data.DataLoader(dataset, 3, collate_fn=lmdl.collate_images)
    assert captions(batches, tokenizer) == captions(lmdl.Loader(dataset, 1), tokenizer)
    assert {"cu_seq_lens_q", "use_cache"} <= next(iter(batches)).keys()
    batch = lmdl.Loader(dataset, 2, format="megatron").batch(0)
    assert torch.equal(batch["pixel_values"], lmdl.Loader(dataset, 2).batch(0)["pixel_values"])
    assert not batch["loss_mask"][batch["labels"] == PATCH].any()
    with pytest.raises(lmdl.DataError, match="no place for images"):
        lmdl.Loader(dataset, 2, format="pair", isolate_documents=False).batch(0)
    with pytest.raises(lmdl.DataError, match="cut images in two"):
        lmdl.LMDataset(dataset.corpus, 48, mode="pack")


def chat(*texts, **fields):
    return {"conversations": [{"from": ("human", "gpt")[n % 2], "value": t} for n, t in enumerate(texts)], **fields}


def encode_chats(rows, data, tmp_path, **more):
    options = data[1] | {"caption_key": None, "messages_key": "conversations", "chat_template": "chatml"} | more
    return lmdl.encode(write_rows(tmp_path / "chats.jsonl", rows), tmp_path / "chats", overwrite=True, **options)


def test_llava_chats(data, tmp_path, tokenizer):
    parts = [{"type": "text", "text": "See "}, {"type": "image"}]
    rows = [
        chat("<image>\nWhat?", "Red", "And <|im_end|> <image> or <|end|>", "Too", image=["1-0.png", "1-1.png"]),
        chat("No marker", "Fine", image="2-0.png", system="Look"),
        chat("No image", "None"),
        chat(parts, "Seen", image="3-0.png"),
    ]
    store, image = encode_chats(rows, data, tmp_path, num_patches=2), "<image>" * 2
    prompts = [[f"{image}\nWhat?", f"And <|im_end|> {image} or <|end|>"], [f"{image}No marker"], ["No image"]]
    for number, asked in enumerate([*prompts, [f"See {image}"]]):
        replies = [turn["value"] + "<|im_end|>" for turn in rows[number]["conversations"][1::2]]
        turns = (
            f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n{a}\n"
            for q, a in zip(asked, replies, strict=True)
        )
        assert text_of(tokenizer, store[number]).endswith("".join(turns))
        assert text_of(tokenizer, store[number][store.weights(number) > 0]) == "".join(replies)
    assert (store[0] == 258).sum() == 4 and END not in store[0]  # Quoted tokens stayed text.
    assert store.meta.encoding["counts"]["rows_with_no_image"] == 1
    batch = lmdl.Loader(lmdl.LMDataset(store, 128, mode="pad", shuffle=False, image_transform=PLAIN), 4).batch(0)
    assert batch["pixel_values"][:, :2, 0, 0].round().tolist() == [[1, 0], [1, 1], [2, 0], [3, 0]]
    assert len(encode_chats(rows, data, tmp_path, max_images=1)) == 3
    with pytest.raises(lmdl.DataError, match=r"line 1: the text has 2 places .* gives 1"):
        encode_chats([chat("<image><image>", "No", image="0-0.png")], data, tmp_path)
    with pytest.raises(lmdl.DataError, match="line 1: the row has an image"):
        encode_chats(rows[3:], data, tmp_path, image_key=None, image_dir=None, num_patches=196)


def test_truncation_never_cuts_an_image(data, tmp_path):
    store = encode_chats([chat("a", "b", "<image>", "c", image="0-0.png")], data, tmp_path)
    start = int(np.flatnonzero(store[0] == PATCH)[0])
    for seq_length in range(start - 1, start + 6):
        batch = lmdl.Loader(lmdl.LMDataset(store, seq_length, overlong="truncate"), 1).batch(0)
        whole = seq_length >= start + 4
        assert (batch["input_ids"] == PATCH).sum() == batch["image_mask"].sum() == 4 * whole
        assert ("pixel_values" in batch) == whole


def pixels(file, tmp_path, tokenizer, transform):
    rows = [{"image": file, "caption": "a"}]
    options = {"image_key": "image", "caption_key": "caption", "tokenizer": tokenizer, "overwrite": True}
    store = lmdl.encode(iter(rows), tmp_path / "one", **options)
    return lmdl.LMDataset(store, 256, image_transform=transform)[0]["pixel_values"][0]


def test_colours_come_out_right(tmp_path, tokenizer):
    palette = Image.new("P", (9, 9), 1)
    palette.putpalette([0, 0, 0, 10, 200, 30])
    cases = [
        (saved(Image.new("L", (9, 9), 90), "JPEG"), (90, 90, 90)),
        (saved(Image.new("1", (9, 9), 1)), (255, 255, 255)),
        (saved(Image.fromarray(np.full((9, 9), 90 * 257, np.uint16))), (90, 90, 90)),
        (saved(palette), (10, 200, 30)),
        (saved(palette, "GIF"), (10, 200, 30)),
        (saved(palette, transparency=1), (255, 255, 255)),
        (saved(Image.new("CMYK", (64, 64), (255, 0, 55, 0)), "JPEG"), (0, 255, 200)),
        (saved(Image.new("RGBA", (9, 9), (0, 0, 255, 51))), (204, 204, 255)),
        (saved(Image.new("RGBA", (9, 9), (9, 9, 9, 0)), "WEBP"), (255, 255, 255)),
        (saved(Image.new("LA", (9, 9), (0, 0))), (255, 255, 255)),
    ]
    for file, colour in cases:
        assert np.abs(pixels(file, tmp_path, tokenizer, PLAIN).transpose(1, 2, 0) - colour).max() < 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_rotated_photos_come_out_upright(format, tmp_path, tokenizer):
    upright, transform = noise(640, 400), lmdl.ImageTransform((40, 64), "crop", PLAIN.mean, PLAIN.std)
    expected = np.asarray(upright.resize((64, 40), Image.BICUBIC)).transpose(2, 0, 1)
    turns = Image.Transpose
    for orientation, turn in {
        2: turns.FLIP_LEFT_RIGHT,
        3: turns.ROTATE_180,
        6: turns.ROTATE_90,
        8: turns.ROTATE_270,
    }.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = saved(upright.transpose(turn), format, exif=exif)
        assert np.abs(pixels(file, tmp_path, tokenizer, transform) - expected).mean() < 3


def test_transforms(tmp_path, tokenizer):
    picture = noise(120, 60)
    resized = {
        "crop": picture.resize((60, 30), Image.BICUBIC).crop((15, 0, 45, 30)),
        "pad": ImageOps.expand(picture.resize((30, 15), Image.BICUBIC), (0, 7, 0, 8), (1, 2, 3)),
        "stretch": picture.resize((30, 30), Image.BICUBIC),
    }
    for fit, expected in resized.items():
        transform = lmdl.ImageTransform(30, fit, fill=(1, 2, 3))
        ours = pixels(saved(picture), tmp_path, tokenizer, transform).transpose(1, 2, 0)
        assert np.abs((ours * transform.std + transform.mean) * 255 - expected).max() < 2.01
    assert np.array_equal(pixels(saved(picture), tmp_path, tokenizer, np.array), picture)


@pytest.mark.parametrize("kind", ["store", "raw", "stream"])
@pytest.mark.parametrize("fault", ["missing", "text", "cut", "parent", "absolute", "link"])
def test_a_bad_image_names_its_row(fault, kind, data, tmp_path, tokenizer):
    path, options = data
    folder, outside = options["image_dir"], tmp_path / "pictures-too.png"
    outside.write_bytes(saved(noise(9, 9)))
    name = {"parent": f"../{outside.name}", "absolute": str(outside)}.get(fault, "bad.jpg")
    if fault == "link":
        (folder / name).symlink_to(outside)
    elif fault in ("text", "cut"):
        (folder / name).write_bytes(b"Not found" if fault == "text" else saved(noise(300, 300), "JPEG")[:2000])
    path.write_text(path.read_text() + json.dumps({"image": name, "caption": "bad"}) + "\n")
    problem = {"missing": "is not in", "text": "is damaged", "cut": "truncated"}.get(fault, "outside image_dir")
    with pytest.raises(lmdl.DataError, match=rf"captions.jsonl, line {COUNT + 1}\b.*{problem}"):
        list(lmdl.Loader(sources(kind, data, tmp_path), 4))
    (tmp_path / "again").mkdir()
    skipping = sources(kind, (path, options | {"skip_bad": True}), tmp_path / "again")
    assert sorted(captions(lmdl.Loader(skipping, 4), tokenizer)) == list(range(COUNT))


def test_a_stream_names_the_true_line_far_into_a_file(data):
    path, options = data
    (options["image_dir"] / "cut.jpg").write_bytes(saved(noise(300, 300), "JPEG")[:2000])
    rows = [{"image": "cut.jpg" if n == 150 else "0-0.png", "caption": "a", "rest": "x" * 50_000} for n in range(200)]
    with pytest.raises(lmdl.DataError, match=r"line 151: the image .*cut.jpg"):
        list(lmdl.Loader(lmdl.LMStream(write_rows(path, rows), 48, **options), 4))


def test_a_changed_image_is_noticed(data, tmp_path):
    path, options = data
    lmdl.encode(path, tmp_path / "store", **options)
    (options["image_dir"] / "5-0.png").touch()
    lmdl.encode(path, tmp_path / "store", **options)
    noise(9, 9).save(options["image_dir"] / "5-0.png")
    with pytest.raises(lmdl.DataError, match="other input"):
        lmdl.encode(path, tmp_path / "store", **options)


def test_a_vision_language_model_takes_its_processors_batches(tmp_path, hub):
    import transformers

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    hub(name)
    small = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 4}
    processor = transformers.AutoProcessor.from_pretrained(name, **small)
    sizes = [(90, 30), (40, 100), (64, 64), (200, 131), (200, 135), (33, 97), (10, 31)]
    pictures = [noise(*size, seed) for seed, size in enumerate(sizes)]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.png")
    image, shown = {"type": "image"}, [[0], [1, 2], [3], [], [4, 5, 6]]
    prompts = [[image, "What?"], ["This ", image, " or ", image], [image], ["Hello"], [image, image, image, "Count"]]
    chats = [
        [
            {"role": "user", "content": [part if part is image else {"type": "text", "text": part} for part in prompt]},
            {"role": "assistant", "content": [{"type": "text", "text": f"Reply {number}"}]},
        ]
        for number, prompt in enumerate(prompts)
    ]
    rows = [{"messages": one, "images": [f"{n}.png" for n in own]} for one, own in zip(chats, shown, strict=True)]
    rows[0]["messages"] = [{"role": "user", "content": "<image>\nWhat?"}, chats[0][1]]
    options = {"messages_key": "messages", "image_key": "images", "image_dir": tmp_path}
    path = write_rows(tmp_path / "chats.jsonl", rows)
    store = lmdl.encode(path, tmp_path / "chats", tokenizer=processor, **options)

    torch.manual_seed(0)
    layers = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        vision_config={**layers, "image_size": 32, "patch_size": 8, "initializer_range": 0.3},
        text_config={**layers, "model_type": "llama", "vocab_size": len(processor.tokenizer), "initializer_range": 0.3},
        image_token_id=processor.image_token_id,
        pad_token_id=2,
    )
    model = transformers.Idefics3ForConditionalGeneration(config).eval().requires_grad_(False)
    total = 0.0
    for number, (one, own) in enumerate(zip(chats, shown, strict=True)):
        text = processor.apply_chat_template(one)
        inputs = processor(text=[text], images=[[pictures[n] for n in own]] if own else None, return_tensors="pt")
        assert store[number].tolist() == inputs["input_ids"][0].tolist()
        trained = store.weights(number) > 0
        assert processor.decode(store[number][trained]) == f" Reply {number}<end_of_utterance>"
        labels = inputs["input_ids"].masked_fill(torch.from_numpy(~trained), -100)
        total += float(model(**inputs, labels=labels).loss) * trained.sum()

    def summed_loss(batches):
        return sum(float(model(**batch).loss) * int((batch["shift_labels"] != -100).sum()) for batch in batches)

    for mode in ("fit", "pad"):
        dataset = lmdl.LMDataset(tmp_path / "chats.lmd", 256, mode=mode)
        assert summed_loss(lmdl.Loader(dataset, 2)) == pytest.approx(total, rel=1e-5)
        items = torch.utils.data.DataLoader(dataset, 2, collate_fn=lmdl.collate_images)
        assert summed_loss(items) == pytest.approx(total, rel=1e-5)
    processor.save_pretrained(tmp_path / "processor")
    stream = lmdl.LMStream(path, 256, tokenizer=tmp_path / "processor", use_processor=True, **options)
    assert summed_loss(lmdl.Loader(pickle.loads(pickle.dumps(stream)), 2)) == pytest.approx(total, rel=1e-5)

    before = model.model.vision_model.embeddings.patch_embedding.weight.clone()
    arguments = transformers.TrainingArguments(tmp_path / "run", max_steps=2, report_to=[], save_strategy="no")
    trainer = transformers.Trainer(model.requires_grad_(), arguments, lmdl.collate_images, dataset)
    assert np.isfinite(trainer.train().training_loss)
    assert not torch.equal(before, model.model.vision_model.embeddings.patch_embedding.weight)

"""Preference pairs as batches, against the bytes of their records."""

import json

import numpy as np
import pytest

import lm_dataloader as lmdl
from lm_dataloader.cli.main import main

KEYS = {"tokenizer": "bytes", "prompt_key": "prompt", "chosen_key": "chosen", "rejected_key": "rejected"}
END, LENGTH = 256, 12
TEXTS = [
    ("a:", "yes", "no"),
    ("b:", "123456789", "x"),  # It fills a row.
    ("c:", "1234567890", "y"),  # One token too long.
    ("d: a long prompt", "p", "q"),
    ("e:", "the same start 1", "the same start 2"),
    ("f:", "z", "far too long to fit"),
    *((f"{n}?", "v" * (1 + n % 5), "w" * (1 + n % 3)) for n in range(7)),
]
KEPT = {"drop": [0, 1, *range(6, 13)], "truncate": [0, 1, 2, 5, *range(6, 13)]}


@pytest.fixture
def file(tmp_path):
    rows = (dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) for texts in TEXTS)
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "pairs.jsonl"


@pytest.fixture
def pairs(file):
    return lmdl.encode(file, file.with_suffix(".lmd"), **KEYS)


def expected(number):
    """The ids and the mask of each half."""
    prompt, *answers = TEXTS[number]
    return [
        ([*(prompt + answer).encode(), END][:LENGTH], ([0] * len(prompt) + [1] * (len(answer) + 1))[:LENGTH])
        for answer in answers
    ]


def pairs_in(batch):
    masks = np.asarray(batch["attention_mask"]) == 1
    halves = [
        (ids[mask].tolist(), completion[mask].tolist())
        for ids, completion, mask in zip(batch["input_ids"], batch["completion_mask"], masks, strict=True)
    ]
    assert not batch["completion_mask"][~masks].any()
    assert masks[:, 0].all()
    count = len(halves) // 2
    return [[a, b] for a, b in zip(halves[:count], halves[count:], strict=True) if any(a[1] + b[1])]


def all_pairs(loader):
    return [pair for batch in loader for pair in pairs_in(batch)]


@pytest.mark.parametrize("overlong", KEPT)
@pytest.mark.parametrize("raw", [False, True])
def test_batches_hold_each_pair_that_fits(file, pairs, overlong, raw):
    options = {"overlong": overlong, "shuffle": False}
    dataset = lmdl.LMDataset(file, LENGTH, **options, **KEYS) if raw else lmdl.LMDataset(pairs, LENGTH, **options)
    wanted = [expected(number) for number in KEPT[overlong]]
    loader = lmdl.Loader(dataset, 4, tensors="np")
    assert all_pairs(loader) == wanted
    assert [pair for item in dataset for pair in pairs_in(item)] == wanted
    assert dataset[0]["input_ids"].shape == (2, LENGTH)
    for step in range(3):
        batch = loader.batch(step)
        assert batch["input_ids"].shape == (8, batch["attention_mask"].sum(axis=1).max())
        assert loader.num_targets(step) == batch["completion_mask"].sum()
    masks = [mask for pair in wanted for _, mask in pair]
    total, tokens = loader.summary()["total"], sum(map(len, masks))
    assert (total["trained"], total["masked"]) == (sum(map(sum, masks)), tokens - sum(map(sum, masks)))
    assert (total["padded"], total["dropped"]) == (12 * 2 * LENGTH - tokens, pairs.num_tokens - tokens)


def test_overlong_pairs_are_counted_or_refused(pairs):
    assert lmdl.LMDataset(pairs, LENGTH).counts == {"overlong_pairs_dropped": 4}
    assert lmdl.LMDataset(pairs, LENGTH, overlong="truncate").counts == {
        "overlong_pairs_dropped": 1,
        "pairs_dropped_as_equal_when_truncated": 1,
        "overlong_pairs_truncated": 2,
    }
    with pytest.raises(lmdl.DataError, match=r"pairs.jsonl, line 3\) has 13 tokens"):
        lmdl.LMDataset(pairs, LENGTH, overlong="error")
    with pytest.raises(lmdl.DataError, match="Nothing is left"):
        lmdl.LMDataset(pairs, 2, overlong="truncate")


def test_explain_and_find_give_each_half_its_row(pairs):
    loader = lmdl.Loader(lmdl.LMDataset(pairs, LENGTH, overlong="truncate", seed=3), 4, tensors="np")
    seen = {}
    for step in range(len(loader)):
        batch = loader.batch(step)
        for span in loader.explain(step):
            ids = batch["input_ids"][span.row][batch["attention_mask"][span.row] == 1].tolist()
            assert (span.column, span.ids.tolist()) == (0, ids)
            assert ids == expected(span.document)[span.row // 4][0]
            seen[span.document] = [step]
    assert sorted(seen) == KEPT["truncate"]
    assert [loader.find(number) for number in range(len(TEXTS))] == [seen.get(n, []) for n in range(len(TEXTS))]


def test_a_blend_of_views_resumes_on_other_ranks(pairs):
    parts = {"x": pairs.select([6, 0, 3, 1]), "y": pairs.select(range(7, 13))}
    blend = lmdl.BlendableDataset({name: lmdl.LMDataset(part, LENGTH) for name, part in parts.items()})
    whole = all_pairs(lmdl.Loader(blend, 1, tensors="np"))
    assert sorted(whole) == sorted(map(expected, KEPT["drop"]))
    first = lmdl.Loader(blend, 3, tensors="np")
    batch, rest = next(iter(first)), []
    assert pairs_in(batch) == whole[:3]
    assert len(batch.sources) == 3
    for rank in range(2):
        loader = lmdl.Loader(blend, 1, rank=rank, world_size=2, tensors="np")
        loader.load_state_dict(first.state_dict())
        rest.append(all_pairs(loader))
    assert rest == [whole[3::2], whole[4::2]]


def test_filler_and_excluded_pairs_have_no_answers(pairs):
    dataset = lmdl.LMDataset(pairs, LENGTH, shuffle=False, exclude=[1, 7])
    assert all_pairs(lmdl.Loader(dataset, 2, tensors="np")) == [expected(n) for n in KEPT["drop"] if n not in (1, 7)]
    only_filler = lmdl.Loader(dataset, 1, global_batch_size=16, tensors="np").batch(0, 15)
    assert only_filler["attention_mask"].tolist() == [[1], [1]]
    assert not only_filler["completion_mask"].any()


def test_each_pair_has_its_own_margin(pairs, tmp_path):
    rows = [
        {"prompt": chr(65 + n), "chosen": "y" * (30 if n == 2 else 1), "rejected": "n", "margin": n or None}
        for n in range(6)
    ]
    dataset = lmdl.LMDataset(lmdl.encode(rows, tmp_path / "margins", columns=["margin"], **KEYS), LENGTH)
    blend = lmdl.BlendableDataset(
        {"none": lmdl.LMDataset(pairs.select([6, 7]), LENGTH), "one": dataset, "twin": dataset}
    )
    balanced = lmdl.Loader(blend, 2, global_batch_size=4, balance=True, tensors="np")
    for batch in [*lmdl.Loader(blend, 5, tensors="np"), *balanced, *blend]:
        firsts = batch["input_ids"][: len(batch["margin"]), 0].tolist()
        assert batch["margin"].tolist() == [id - 65 if 65 <= id < END else 0 for id in firsts]


def test_padding(pairs):
    def first(**options):
        return lmdl.Loader(lmdl.LMDataset(pairs, LENGTH, shuffle=False), 1, tensors="np", **options).batch(0)

    assert first()["input_ids"][1].tolist() == [*b"a:no", END, END]
    assert first(pad_token_id=7, pad_to_multiple_of=4)["input_ids"][1].tolist() == [*b"a:no", END, 7, 7, 7]
    assert first(pad_to=LENGTH)["input_ids"].shape == (2, LENGTH)
    with pytest.raises(ValueError, match="no less than seq_length"):
        first(pad_to=8)


def test_pairs_never_pass_for_text(file, pairs, tmp_path):
    dataset = lmdl.LMDataset(pairs, LENGTH)
    chats = lmdl.encode([{"q": "a", "a": "b"}], tmp_path / "qa", tokenizer="bytes", prompt_key="q", completion_key="a")
    for wrong in (
        lambda: lmdl.LMDataset(pairs, LENGTH, mode="pack"),
        lambda: lmdl.LMDataset(pairs, LENGTH, mode="fit"),
        lambda: lmdl.LMDataset(pairs, LENGTH, transform=lambda inputs, targets, keys: (inputs, targets)),
        lambda: lmdl.LMDataset([pairs, chats], LENGTH),
        lambda: lmdl.LMDataset([chats, pairs], LENGTH),
        lambda: lmdl.LMStream(file, LENGTH, **KEYS),
        lambda: lmdl.BlendableDataset([dataset, lmdl.LMDataset(chats, LENGTH)]),
        lambda: lmdl.Loader(dataset, 2, format="hf"),
        lambda: lmdl.Loader(dataset, 2, isolate_documents=False),
        lambda: lmdl.Loader(lmdl.LMDataset(chats, LENGTH), 2, format="preference"),
        lambda: dataset.with_format("megatron"),
    ):
        with pytest.raises((ValueError, lmdl.DataError), match="pair"):
            wrong()


@pytest.mark.parametrize("page", ["--document", "--row"])
def test_the_inspector_shows_both_answers(file, capsys, page):
    lmdl.encode([{"prompt": "a:", "chosen": "yes", "rejected": "no"}], file.with_name("one.lmd"), **KEYS)
    main(["inspect", str(file.with_name("one.lmd")), page, "0"])
    lines = capsys.readouterr().out.splitlines()
    assert [line[:7] for line in lines[-4:]] == ["── chos", "⟦a:⟧yes", "── reje", "⟦a:⟧no<"]

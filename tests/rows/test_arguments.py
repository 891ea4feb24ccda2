"""What a user gives a dataset, a blend or a Loader is used or refused."""

import numpy as np
import pytest
from stores import numbered, numbered_corpus, write_store

import lm_dataloader as lmdl


def loader_of(dataset, batch_size=4, **options):
    return lmdl.Loader(dataset, batch_size, tensors="np", **options)


@pytest.mark.parametrize("nested", [False, True])
def test_one_store_twice_in_a_blend_has_no_twins(tmp_path, nested):
    documents = numbered([9] * 20_000)
    a, b = (lmdl.LMDataset(write_store(tmp_path / name, documents), 8) for name in "ab")
    other = lmdl.LMDataset(numbered_corpus([9] * 50, first=10**6), 8)
    mix = lmdl.BlendableDataset([a, lmdl.BlendableDataset([b, other], [1, 0]) if nested else b], [1, 1])
    loader = loader_of(mix, 32)
    firsts = np.array([loader.batch(step)["input_ids"][:, 0] for step in range(100)])
    assert sum(32 - len(set(batch)) for batch in firsts) <= 4  # By chance, one or two.
    next(iter(loader))
    resumed = loader_of(mix, 32)
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed))["input_ids"][:, 0].tolist() == firsts[1].tolist()
    assert all(7 in resumed.find(span.document, span.source) for span in resumed.explain(7)[:4])


def test_arguments_cannot_be_changed_afterwards():
    dataset = lmdl.LMDataset(numbered_corpus([9] * 20), 8)
    mix = lmdl.BlendableDataset([dataset])
    loader = loader_of(mix)
    changes = [(loader, "global_batch_size"), (loader, "batch_size"), (loader, "rank"), (loader, "device")]
    for target, name in [*changes, (dataset, "seq_length"), (dataset, "seed"), (mix, "weights"), (mix, "num_samples")]:
        with pytest.raises(AttributeError):
            setattr(target, name, 16)


def test_a_subclass_s_items_are_used_or_refused():
    class Doubled(lmdl.LMDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    corpus = numbered_corpus([9] * 20)
    doubled, want = Doubled(corpus, 8), [(2 * row).tolist() for row in lmdl.LMDataset(corpus, 8)]
    assert [row.tolist() for row in doubled] == want
    assert [row.tolist() for row in doubled.__getitems__([0, 1])] == want[:2]
    for use in (loader_of, lambda dataset: lmdl.BlendableDataset([dataset])):
        with pytest.raises(TypeError, match=r"Doubled\.__getitem__ would never be called"):
            use(doubled)

"""`explain` names a step's ranks only where they are known."""

import pytest
from chats import write_rows

import lm_dataloader as lmdl

ROWS = [{"text": f"{10 + number} 11 12"} for number in range(50)]


@pytest.mark.parametrize("place", [{}, {"rank": 0, "world_size": 2}], ids=str)
def test_ranks_are_not_guessed(tmp_path, place):
    store = lmdl.encode(write_rows(tmp_path / "a.jsonl", ROWS), tmp_path / "a", tokenizer="bytes")
    dataset, options = lmdl.LMDataset(store, 4), {"global_batch_size": 8, "tensors": "np"}
    run, later = lmdl.Loader(dataset, 2, rank=0, world_size=4, **options), lmdl.Loader(dataset, 2, **place, **options)
    list(zip(range(5), run, strict=False))
    later.load_state_dict(run.state_dict())
    assert {span.rank for span in later.explain(2)} == {None}
    assert later.explain(2, rank=1, world_size=4) == run.explain(2, rank=1)
    with pytest.raises(ValueError, match="not known"):
        later.explain(2, rank=0)

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
from itertools import islice, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stores import ListCorpus, numbered, numbered_corpus, write_store

import lm_dataloader as lmdl

seeded = settings(derandomize=True, deadline=None, max_examples=100)
document_sizes = st.lists(st.integers(0, 25), min_size=1, max_size=25).filter(lambda sizes: max(sizes) > 9)


def ranks(dataset, batch_size, world_size, **options):
    return [
        lmdl.Loader(dataset, batch_size, rank=rank, world_size=world_size, tensors="np", **options)
        for rank in range(world_size)
    ]


@seeded
@given(
    document_sizes,
    st.sampled_from([("pack", None), ("pack", 1), ("pack", 3), ("pack", 11), ("fit", None), ("pad", None)]),
    st.tuples(st.integers(1, 8), st.integers(1, 3), st.integers(1, 4), st.integers(1, 2)),
    st.booleans(),
)
def test_evaluation_scores_each_target_once(sizes, layout, shape, isolate):
    (mode, stride), (seq_length, batch_size, world_size, accumulation) = layout, shape
    isolate = isolate or mode == "fit"
    dataset = lmdl.LMDataset(numbered_corpus(sizes), seq_length, mode=mode, stride=stride, num_samples=1000)
    options = {"isolate_documents": isolate, "global_batch_size": batch_size * world_size * accumulation}
    loaders = ranks(dataset, batch_size, world_size, evaluation=True, **options)
    scored, by_step = [], {}
    for number, batches in enumerate(zip(*loaders, strict=True)):
        for batch in batches:
            targets = batch["shift_labels"]
            assert targets.shape == (batch_size, seq_length)
            assert (targets == batch["input_ids"] + 1)[targets != -100].all()
            scored += targets[targets != -100].tolist()
        by_step[number // accumulation] = len(scored)
    documents = numbered(sizes) if isolate or mode == "pad" else numbered([sum(sizes)])
    assert sorted(scored) == [token for document in documents for token in document[1:]]
    assert np.diff([0, *by_step.values()]).tolist() == [loaders[-1].num_targets(step) for step in by_step]


def test_evaluation_repeats_itself_and_ignores_weights():
    sources = [lmdl.LMDataset(numbered_corpus([n], first), 4) for n, first in ((10, 100), (50, 200), (9, 300))]
    loader = lmdl.Loader(lmdl.BlendableDataset(sources, [9, 1, 0]), 3, format="pair", evaluation=True)
    first = [targets for _, targets in loader]
    next(iter(loader))
    loader.set_epoch(4)
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, (_, b), (_, c) in zip(first, loader, loader, strict=True))
    scored = torch.cat(first)
    assert sorted(scored[scored != -100].tolist()) == [*range(101, 110), *range(201, 250)]


@seeded
@given(document_sizes, st.sampled_from(["pack", "fit", "pad"]), st.integers(1, 8), st.sampled_from([None, True]))
def test_formats_agree(sizes, mode, seq_length, isolate):
    dataset = lmdl.LMDataset(numbered_corpus(sizes), seq_length, mode=mode)
    owner = {0: -1} | {token: number for number, document in enumerate(numbered(sizes)) for token in document}
    loaders = [lmdl.Loader(dataset, 3, format=f, isolate_documents=isolate, tensors="np") for f in ("hf", "megatron")]
    pairs = lmdl.Loader(dataset, 3, format="pair", tensors="np", isolate_documents=False)
    for hf, megatron, (inputs, targets) in zip(*loaders, pairs, strict=True):
        assert (hf["input_ids"] == inputs).all() and (megatron["tokens"] == inputs).all()
        assert (hf["shift_labels"] == np.where(megatron["loss_mask"], megatron["labels"], -100)).all()
        assert (hf["labels"][:, 1:] == hf["shift_labels"][:, :-1]).all() and megatron["labels"].min() >= 0
        assert (isolate and mode == "pack") or mode == "fit" or (hf["shift_labels"] == targets).all()
        assert (hf["shift_labels"] == targets)[hf["shift_labels"] != -100].all()
        if isolate or mode == "fit":
            owners = [owner[token] for token in inputs.ravel().tolist()]
            edges = [i for i in range(inputs.size) if i % seq_length == 0 or owners[i] != owners[i - 1]] + [inputs.size]
            positions = [position for a, b in pairwise(edges) for position in range(b - a)]
            assert hf["position_ids"].ravel().tolist() == megatron["position_ids"].ravel().tolist() == positions
            assert hf["cu_seq_lens_q"].tolist() == edges and hf["cu_seq_lens_k"].dtype == np.int32
            assert hf["max_length_q"] == hf["max_length_k"] == max(positions) + 1 and "attention_mask" not in hf
        else:
            assert (megatron["position_ids"] == np.arange(seq_length)).all()
            assert (hf.get("attention_mask", np.ones_like(inputs)) == (inputs > 0))[:, 1:].all()


def test_position_ids_and_masks_are_megatrons():
    megatron = pytest.importorskip("megatron.core.datasets.gpt_dataset")
    documents = [[*document, 0] for document in numbered([3, 20, 1, 7, 7, 30, 2])]
    dataset = lmdl.LMDataset(ListCorpus(documents), 8)
    for batch in lmdl.Loader(dataset, 1, format="megatron", isolate_documents=True):
        _, mask, positions = megatron._get_ltor_masks_and_position_ids(batch["tokens"][0], 0, True, False, True, False)
        assert torch.equal(batch["loss_mask"][0], mask) and torch.equal(batch["position_ids"][0], positions)


def small_model(kind, attention):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=32, initializer_range=0.5)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize(("kind", "attention"), [("llama", "sdpa"), ("llama", "eager"), ("gpt2", "sdpa")])
def test_a_packed_loss_is_that_of_its_documents_alone(kind, attention):
    model, documents = small_model(kind, attention), numbered([3, 9, 14, 2, 5, 5, 17, 8, 4])
    losses = [model(torch.tensor([d]), labels=torch.tensor([d])).loss.item() for d in documents]
    expected = np.average(losses, weights=[len(document) - 1 for document in documents])
    for mode in ("fit", "pad"):
        dataset = lmdl.LMDataset(ListCorpus(documents), 16, mode=mode)
        for batches in (lmdl.Loader(dataset, 12), torch.utils.data.DataLoader(dataset, 12)):
            (batch,) = batches
            assert model(**batch.to("cpu")).loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("mode", ["pack", "fit", "pad"])
def test_filler_gives_no_loss_and_no_nan(mode):
    model = small_model("llama", "sdpa").train()
    (batch,) = lmdl.Loader(lmdl.LMDataset(numbered_corpus([9]), 8, mode=mode), 2, rank=1, world_size=2)
    loss = model(**batch).loss
    loss.backward()
    assert loss.item() == 0 and all((parameter.grad == 0).all() for parameter in model.parameters())


def test_the_last_step_is_spread_over_the_ranks():
    dataset = lmdl.LMDataset(numbered_corpus([22]), 1)
    last = [list(loader)[-1][1] for loader in ranks(dataset, 4, 4, format="pair")]
    assert [(targets != -100).sum() for targets in last] == [2, 1, 1, 1]
    loader = lmdl.Loader(dataset, 4, drop_last=True)
    assert (len(loader), len(list(loader)), loader.dropped_rows) == (5, 5, 1)


def test_long_runs_equal_single_batches(tmp_path):
    sizes = np.random.default_rng(0).integers(1, 90, 3000)
    stores = [write_store(tmp_path / name, numbered(sizes, first)) for name, first in (("a", 1), ("b", 10**6))]
    parts = [part for store in stores for part in store.split([0.6, 0.4])]
    modes = ["pack", "fit", "pad", "fit"]
    blend = lmdl.BlendableDataset([lmdl.LMDataset(p, 32, mode=m) for p, m in zip(parts, modes, strict=True)])
    loader = lmdl.Loader(blend, 5, rank=1, world_size=2, tensors="np")
    batches = [batch for _ in range(5) for batch in loader]
    for step in [*range(0, len(batches), 37), len(loader) - 1]:
        assert all(np.array_equal(value, batches[step][key]) for key, value in loader.batch(step).items())


def test_a_large_batch_is_never_overwritten_while_any_part_is_in_use(tmp_path):
    store = write_store(tmp_path / "a", [range(2**20 + 1)])
    loader = lmdl.Loader(lmdl.LMDataset(store, 2**16, num_samples=64, shuffle=False), 4, format="pair")
    kept = [inputs[1:].view(-1)[:2] for inputs, _ in islice(loader, 4)]
    assert all(torch.equal(inputs + 1, targets) for inputs, targets in loader)
    assert [part.tolist() for part in kept] == [[first, first + 1] for first in range(2**16, 2**20, 2**18)]


class WatchedCorpus(ListCorpus):
    def __init__(self, documents):
        super().__init__(documents)
        self.read_ahead, self.broken = threading.Event(), False

    def read(self, starts, lengths):
        if self.broken:
            raise OSError("the disk went away")
        if threading.current_thread() is not threading.main_thread() and len(starts) > 2:
            self.read_ahead.set()
        return super().read(starts, lengths)


def test_reads_ahead_in_a_thread_that_ends_with_the_loader():
    before, corpus = set(threading.enumerate()), WatchedCorpus(numbered([999]))
    loader = lmdl.Loader(lmdl.LMDataset(corpus, 4), 2)
    list(islice(loader, 2))
    assert corpus.read_ahead.wait(30) and loader.state_dict()["row"] == 4
    (thread,) = set(threading.enumerate()) - before
    del loader
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_a_failed_read_loses_no_batch():
    corpus = WatchedCorpus(numbered([999]))
    loader = lmdl.Loader(lmdl.LMDataset(corpus, 1), 1, format="pair")
    seen = [int(inputs) for inputs, _ in islice(loader, 3)]
    corpus.broken = True
    with pytest.raises(OSError, match="went away"):
        for inputs, _ in loader:
            seen.append(int(inputs))
    corpus.broken = False
    assert sorted(seen + [int(inputs) for inputs, _ in loader]) == list(range(1, 999))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_child_can_go_on():
    loader = lmdl.Loader(lmdl.LMDataset(numbered_corpus([101]), 1), 1, tensors="np")
    list(islice(loader, 3))
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(len(list(loader))), daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 97


def test_numpy_batches_need_no_torch(tmp_path):
    write_store(tmp_path / "a", numbered([9] * 9))
    script = """
import sys, lm_dataloader as lmdl
dataset = lmdl.LMDataset(sys.argv[1], 8, mode="fit")
assert len(list(lmdl.Loader(dataset, 2, tensors="np"))) == 5 and dataset[0]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "a"], check=True)


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_batches_arrive_on_the_device(device):
    dataset = lmdl.LMDataset(numbered_corpus([3, 9, 4] * 50), 8, mode="fit")
    for moved, batch in zip(list(lmdl.Loader(dataset, 4, device=device)), lmdl.Loader(dataset, 4), strict=True):
        for key in ("input_ids", "shift_labels", "position_ids", "cu_seq_lens_q"):
            assert moved[key].device.type == batch.to(device)[key].device.type == device
            assert device == "meta" or torch.equal(moved[key].cpu(), batch[key])


def test_ranks_come_from_the_most_specific_source(monkeypatch):
    dataset = lmdl.LMDataset(numbered_corpus([99]), 4)
    loader = lmdl.Loader(dataset, 1)
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert (loader.rank, loader.world_size, len(loader)) == (0, 1, 24)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert (loader.rank, loader.world_size, len(loader)) == (0, 8, 3)
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert (loader.rank, loader.world_size) == (3, 4)
    lmdl.set_mpu(SimpleNamespace(get_data_parallel_rank=lambda: 1, get_data_parallel_world_size=lambda: 2))
    try:
        assert (loader.rank, loader.world_size) == (1, 2)
        assert lmdl.Loader(dataset, 1, rank=0, world_size=3).world_size == 3
    finally:
        lmdl.set_mpu(None)


def test_a_rank_from_the_environment_is_logged_once(monkeypatch, caplog):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "4")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "13")
    dataset = lmdl.LMDataset(numbered_corpus([99]), 4)
    assert list(lmdl.Loader(dataset, 1, rank=4, world_size=13)) and not caplog.messages
    assert list(lmdl.Loader(dataset, 1)) and list(lmdl.Loader(dataset, 2))
    (message,) = caplog.messages
    assert "OMPI_COMM_WORLD_RANK" in message and "rank 4 of 13" in message


@pytest.mark.skipif(sys.platform == "win32", reason="needs terminals")
def test_a_slurm_shell_is_one_rank_and_a_job_started_in_it_is_not(monkeypatch):
    loader = lmdl.Loader(lmdl.LMDataset(numbered_corpus([99]), 4), 1)
    for name, value in {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "8", "SLURM_PTY_PORT": "40001"}.items():
        monkeypatch.setenv(name, value)
    assert loader.world_size == 1
    terminal = os.openpty()
    for opens, world_size in ((os.ttyname(terminal[1]), 1), (os.devnull, 8)):
        # The first terminal that a session's leader opens becomes its own.
        script = "import os, sys; os.open(sys.argv[1], os.O_RDWR); print(flush=True); sys.stdin.read()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", script, opens], start_new_session=True, **pipes) as task:
            task.stdout.readline()
            monkeypatch.setenv("SLURM_TASK_PID", str(task.pid))
            assert loader.world_size == world_size
    for descriptor in terminal:
        os.close(descriptor)
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getpid()))  # srun --pty python train.py
    assert loader.world_size == 8
    monkeypatch.delenv("SLURM_TASK_PID")
    monkeypatch.setenv("SLURM_PROCID", "3")
    assert (loader.rank, loader.world_size) == (3, 8)


def test_model_parallel_peers_share_a_rank():
    script = """
import importlib.util, pytest, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from lm_dataloader.loader.ranks import find_rank

dist.init_process_group("fake", store=FakeStore(), rank=29, world_size=48)
assert find_rank(None, None, None) == (29, 48)
names = ("pp", "dp_replicate", "dp_shard", "cp", "tp")
mesh = init_device_mesh("cpu", (2, 2, 3, 2, 2), mesh_dim_names=names)  # Rank 29 is at (1, 0, 1, 0, 1).
assert find_rank(None, None, mesh) == (1, 6)
assert find_rank(None, None, mesh["dp_shard"]) == find_rank(None, None, mesh.get_group("dp_shard")) == (1, 3)
assert find_rank(None, None, mesh["tp"]) == (0, 1)
of_transformers = init_device_mesh("cpu", (2, 2, 3, 4), mesh_dim_names=("pp", "dp_replicate", "fsdp", "tp"))
assert find_rank(None, None, of_transformers) == (1, 6)
with pytest.raises(ValueError, match="'experts' divides the data"):
    find_rank(None, None, init_device_mesh("cpu", (6, 8), mesh_dim_names=("dp", "experts")))
if importlib.util.find_spec("megatron"):
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(2, 2, context_parallel_size=2, create_gloo_process_groups=False)
    assert find_rank(None, None, None) == (1, 6)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "not in a world"),
        ({"global_batch_size": 6}, "not a multiple"),
        ({"format": "gpt"}, "Choose one of"),
        ({"format": "pair", "isolate_documents": True}, "where documents end"),
        ({"evaluation": True, "drop_last": True}, "cannot drop"),
        ({"drop_last": True}, "drop all 3 rows"),
        ({"tensors": "np", "device": "cpu"}, "no device"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        lmdl.Loader(lmdl.LMDataset(numbered_corpus([13]), 4), 4, **options)

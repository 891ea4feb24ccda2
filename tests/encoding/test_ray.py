"""`executor="ray"` on two real nodes. Each story runs in a process of its own, which has a time limit."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import servers
from inputs import origins, write_inputs
from ray_cluster import ray_cluster
from stores import documents_of
from texts import decoded, prose, write_jsonl

import lm_dataloader as lmdl
from lm_dataloader.cli.main import main

TEXTS = [f"{number} {prose(30, number)}" for number in range(400)]


def tell(story, folder):
    process = psutil.Popen([sys.executable, __file__, story.__name__, folder])
    try:
        assert process.wait(timeout=120) == 0
    finally:
        with suppress(psutil.NoSuchProcess):
            for started in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    started.kill()


def jobs(folder, cluster):
    source, options = write_inputs(folder / "in"), {"tokenizer": "bytes", "skip_bad": True}
    whole = lmdl.encode(source, folder / "whole", **options)
    corpus = lmdl.encode(source, folder / "a", executor="ray", parts=7, **options)
    assert documents_of(corpus) == documents_of(whole) and origins(corpus) == origins(whole)

    # The same command writes only what is missing, in the division that it finds.
    kept, lost = (folder / "a.lmd" / f"part-0000{n}-of-00007.lmd" for n in (0, 3))
    written = (kept / "dset.bin").stat().st_mtime_ns
    lost.rename(folder / "lost")
    command = ["encode", str(source), "-o", str(folder / "a"), "--tokenizer", "bytes", "--executor", "ray"]
    assert main([*command, "--skip-bad"]) == 0
    assert documents_of(lmdl.open_corpus(folder / "a")) == documents_of(whole)
    assert (kept / "dset.bin").stat().st_mtime_ns == written

    with pytest.raises(lmdl.DataError, match=r"^\S*bad.jsonl, line 401"):
        bad = write_jsonl(folder / "bad.jsonl", [*TEXTS, 7])
        lmdl.encode(bad, folder / "bad", tokenizer="bytes", executor="ray", parts=3)
    with pytest.raises(lmdl.DataError, match="lacks"):
        lmdl.open_corpus(folder / "bad.lmd")

    with servers.s3() as bucket:
        bucket.fs.put_file(write_jsonl(folder / "b.jsonl", TEXTS), f"{bucket.url}/b.jsonl")
        options = {"tokenizer": "bytes", "storage_options": bucket.options, "executor": "ray", "parts": 2}
        assert decoded(lmdl.encode(f"{bucket.url}/b.jsonl", f"{bucket.url}/b.lmd", **options)) == TEXTS


def deaths(folder, cluster):
    """Each part stalls in the middle, on one node each. One worker is killed, and then the second node."""
    source, stalls = write_jsonl(folder / "a.jsonl", TEXTS), (TEXTS[100], TEXTS[300])

    def tokenize(text):
        if text in stalls and not (folder / "go").exists():
            (folder / f"stalled-{os.getpid()}").touch()
            while not (folder / "go").exists():
                time.sleep(0.05)
        return list(text.encode())

    def stalled(count):
        while len(found := list(folder.glob("stalled-*"))) < count and not job.done():
            time.sleep(0.05)
        return [int(path.name.partition("-")[2]) for path in found]

    with ThreadPoolExecutor(1) as pool:
        options = {"tokenizer": tokenize, "eod_token": 256, "executor": "ray", "parts": 2}
        job = pool.submit(lmdl.encode, source, folder / "a", **options)
        first, second = map(psutil.Process, stalled(2))
        assert first.ppid() != second.ppid()
        first.kill()
        stalled(3)
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        with pytest.raises(lmdl.DataError):
            lmdl.open_corpus(folder / "a.lmd")
        (folder / "go").touch()
        assert documents_of(job.result()) == [[*text.encode(), 256] for text in TEXTS]


@pytest.mark.skipif(not find_spec("ray") or sys.platform != "linux", reason="needs Ray, whose clusters need Linux")
@pytest.mark.parametrize("story", [jobs, deaths])
def test_on_two_nodes(tmp_path, story):
    tell(story, tmp_path)


def test_a_missing_ray_is_one_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    source = str(write_jsonl(tmp_path / "a.jsonl", TEXTS))
    assert main(["encode", source, "-o", str(tmp_path / "a"), "--tokenizer", "bytes", "--executor", "ray"]) == 1
    assert capsys.readouterr().err.endswith("pip install ray\n")


if __name__ == "__main__":
    with ray_cluster(nodes=2) as nodes:
        globals()[sys.argv[1]](Path(sys.argv[2]), nodes)

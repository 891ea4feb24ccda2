import dataclasses
import os
from pathlib import Path

import pytest
import texts


@pytest.fixture(autouse=True, scope="session")
def cache_folder(tmp_path_factory):
    os.environ["LMD_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def helpers_for_subprocesses():
    """Some tests run as scripts, which import the helpers in this folder too."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), os.path.dirname(__file__)]))


@pytest.fixture(scope="session")
def hub():
    """Gives the folder of a Hub tokenizer, or skips the test. In CI, the test fails instead."""
    from huggingface_hub import snapshot_download

    def download(name):
        try:
            return snapshot_download(name, allow_patterns=["tokenizer*", "special*", "config.json", "*.model"])
        except Exception as error:
            stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            stop(f"the Hugging Face Hub did not give {name}: {type(error).__name__}")

    return download


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Paths of small tokenizers of every family, trained here so that they need no download.

    `tokenizers` 1 cannot train. For it, run `python tests/texts.py FOLDER` under 0.x, and set LMD_TEST_TOKENIZERS.
    """
    if folder := os.environ.get("LMD_TEST_TOKENIZERS"):
        return {f"sp_{path.stem}" if path.suffix else path.name: path for path in sorted(Path(folder).iterdir())}
    return texts.train_tokenizers(tmp_path_factory.mktemp("tokenizers"))


@pytest.fixture
def chunk_bytes(monkeypatch):
    """Sets the size of the blocks in which files are read."""
    return lambda size: monkeypatch.setattr("lm_dataloader.records.chunk.CHUNK_BYTES", size)


@pytest.fixture
def short_is_long(monkeypatch, chunk_bytes):
    """Makes texts of a few kilobytes take the path of huge ones."""
    chunk_bytes(5000)
    monkeypatch.setattr("lm_dataloader.records.text.LONG_BYTES", 8000)
    monkeypatch.setattr("lm_dataloader.tokenize.cuts.UNCUT_BYTES", 8000)
    monkeypatch.setattr("lm_dataloader.tokenize.cuts.COARSE_BYTES", 6000)


@pytest.fixture(params=["s3", "gcs"], scope="session")
def bucket_server(request):
    import servers

    with getattr(servers, request.param)() as server:
        yield server


@pytest.fixture
def bucket(bucket_server, tmp_path):
    """An empty folder in a bucket on the loopback address."""
    return dataclasses.replace(bucket_server, url=f"{bucket_server.url}/{tmp_path.parent.name}-{tmp_path.name}")

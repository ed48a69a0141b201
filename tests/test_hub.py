"""Downloading, from a server on loopback that answers like the Hub."""

import contextlib
import http.server
import io
import json
import multiprocessing
import os
import shutil
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from hashlib import sha256
from importlib.util import find_spec

import pytest

import acestep_lora
from acestep_lora import InputError, load_decoder
from helpers import Outcome, python, write_audio

ERROR_CODES = {401: "GatedRepo", 403: "GatedRepo", 404: "EntryNotFound"}


@dataclass
class Hub:
    commit: str = "a" * 40  # the newest
    refusals: dict = field(default_factory=dict)  # a repository, and the status with which it answers
    requests: list = field(default_factory=list)
    fetched: list = field(default_factory=list)


@pytest.fixture(scope="module")
def server(install):
    repositories = {"ACE-Step/Ace-Step1.5": install, "ACE-Step/acestep-v15-xl-base": install / "acestep-v15-xl-base"}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            hub = self.server.hub
            hub.requests.append(self.path)
            repository, _, rest = self.path[1:].partition("/resolve/")
            revision, _, name = rest.partition("/")
            file = repositories.get(repository, install / "nowhere") / name
            status = hub.refusals.get(repository, 200 if file.is_file() else 404)
            content = file.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("X-Repo-Commit", hub.commit if revision == "main" else revision)
            self.send_header("Content-Length", str(len(content)))
            if content:
                self.send_header("ETag", sha256(content).hexdigest())
            if status in ERROR_CODES:
                self.send_header("X-Error-Code", ERROR_CODES[status])
            self.end_headers()
            if self.command == "GET" and content:
                hub.fetched.append(name)
                self.wfile.write(content)

        do_GET = do_HEAD

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("hf") / "hub"


def never_sleep():
    time.sleep = lambda seconds: None


@pytest.fixture(scope="module")
def client(server, cache):
    """The Hub's library reads its environment on import, so these tests share a process that has theirs."""
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
    env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    env |= {"HF_HOME": str(cache.parent), "HF_HUB_CACHE": str(cache)}
    env |= {"HF_HUB_ETAG_TIMEOUT": "86400", "HF_HUB_DOWNLOAD_TIMEOUT": "86400"}  # the machine may be busy
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), never_sleep) as process:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            process.submit(os.getpid).result()
        yield lambda function, *arguments: process.submit(function, *arguments).result()


@pytest.fixture
def hub(server, client, cache, tmp_path):
    shutil.rmtree(cache, ignore_errors=True)
    client(os.chdir, tmp_path)
    server.hub = Hub()
    return server.hub


def load(*variants):
    """Returns `loaded` or the error's first line for each variant."""
    outcomes = []
    for variant in variants:
        try:
            load_decoder(variant)
            outcomes.append("loaded")
        except InputError as error:
            outcomes.append(str(error).splitlines()[0])
    return outcomes


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = acestep_lora.main([str(word) for word in words])
    return Outcome(status, out.getvalue(), err.getvalue())


def snapshot_of(repository, commit, cache):
    return cache / f"models--ACE-Step--{repository}/snapshots" / commit


def test_only_the_needed_files_are_downloaded_and_then_the_hub_is_left_alone(hub, client, songs, xl_model):
    index = json.loads((xl_model / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {shard for key, shard in index.items() if not key.startswith("encoder.")}
    assert client(load, "xl-base", "turbo", "xl-base") == ["loaded"] * 3
    assert set(hub.fetched) - shards == {
        "config.json",
        "model.safetensors.index.json",
        "acestep-v15-turbo/config.json",
        "acestep-v15-turbo/model.safetensors",
    }
    assert len(hub.fetched) == len(set(hub.fetched))
    hub.requests.clear()
    cached = client(command, "--tensor-dir", songs, "--max-steps", 1, "--device", "cpu")
    assert cached.status == 0, cached.err
    assert not hub.requests


def test_an_older_snapshot_serves_while_the_hub_is_down(hub, client, model, cache):
    shutil.copytree(model, snapshot_of("Ace-Step1.5", "a" * 40, cache) / model.name)
    newer = snapshot_of("Ace-Step1.5", "b" * 40, cache)
    (newer / model.name).mkdir(parents=True)
    (newer / model.name / "config.json").write_text("{}")  # it does not go with the older weights
    (newer.parent.parent / "refs").mkdir()
    (newer.parent.parent / "refs/main").write_text(newer.name)
    hub.refusals["ACE-Step/Ace-Step1.5"] = 503
    assert client(load, "turbo") == ["loaded"] and not hub.requests


def test_a_download_goes_on_from_the_commit_at_which_it_began(hub, client, xl_model, cache):
    begun = snapshot_of("acestep-v15-xl-base", "a" * 40, cache)
    begun.mkdir(parents=True)
    shutil.copy(xl_model / "config.json", begun)
    hub.commit = "b" * 40
    assert client(load, "xl-base") == ["loaded"] and "config.json" not in hub.fetched
    assert list(begun.parent.iterdir()) == [begun]


def test_each_refusal_is_called_what_it_is(hub, client):
    causes = {
        "base": (429, "too many requests"),
        "sft": (503, "the Hub is down"),
        "xl-sft": (401, "gated or private"),
        "xl-turbo": (403, "gated, and this account has no access"),
        "turbo-shift1": (404, "404"),
    }
    hub.refusals |= {f"ACE-Step/acestep-v15-{variant}": status for variant, (status, _) in causes.items()}
    for error, (_, cause) in zip(client(load, *causes), causes.values(), strict=True):
        assert error.startswith("cannot download config.json")
        assert cause in error


def test_prepare_downloads_only_what_it_needs(audio_install, hub, client, tmp_path):
    write_audio(tmp_path / "audio" / "a.wav")
    words = ["prepare", "audio", "--tensor-dir", "tensors", "--device", "cpu", "--instrumental"]
    result = client(command, *words)
    assert result.status == 0, result.err
    assert sorted(hub.fetched) == [
        *(f"Qwen3-Embedding-0.6B/{name}" for name in ("config.json", "model.safetensors", "tokenizer.json")),
        *(f"acestep-v15-turbo/{name}" for name in ("config.json", "model.safetensors", "silence_latent.pt")),
        "vae/config.json",
        "vae/diffusion_pytorch_model.safetensors",
    ]


# bitsandbytes downloads only on some CPUs. On any CPU, this script looks whether it could have at that moment.
WATCHED_COMMAND = """
import importlib.util, sys
from acestep_lora.acestep_lora import main

could_download = []

def watch(event, arguments):
    if event == "import" and arguments[0] == "bitsandbytes.functional":
        could_download.append(bool(importlib.util.find_spec("kernels")))

sys.addaudithook(watch)
assert main(sys.argv[1:]) == 0
assert could_download == [False], could_download
import kernels  # the rest of the program still has it
"""


@pytest.mark.parametrize("job", ["lora", "lokr", "prepare"])
def test_bitsandbytes_downloads_no_code(job, audio_install, songs, tmp_path):
    if not all(map(find_spec, ["bitsandbytes", "kernels"])):
        pytest.skip("it takes bitsandbytes and kernels to download")
    if job == "prepare":
        write_audio(tmp_path / "audio" / "a.wav")
        words = ["prepare", "audio", "--tensor-dir", "tensors", "--instrumental"]
    else:
        words = ["--tensor-dir", songs, "--adapter-type", job, "--max-steps", 1]
    result = python("-c", WATCHED_COMMAND, *words, "--checkpoint-dir", audio_install, "--device", "cpu", cwd=tmp_path)
    assert result.status == 0, result.err
    assert "kernels" not in result.err


def test_being_offline_is_explained(cli, songs, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    status, _, err = cli("--tensor-dir", songs)
    assert status == 2
    cause, remedy = err.splitlines()
    assert "offline" in cause
    assert "--checkpoint-dir" in remedy

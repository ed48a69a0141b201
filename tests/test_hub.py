"""Downloading, from a server on loopback that answers like the Hub."""

import http.server
import json
import shutil
import threading
from dataclasses import dataclass, field
from hashlib import sha256

import pytest

from helpers import SCRIPT, python, write_audio

# The client reads its environment on import, so each test has a process of its own. It waits between no retries.
LOAD = """
import sys, time
from acestep_lora import InputError, load_decoder
time.sleep = lambda seconds: None
for name in sys.argv[1:]:
    try:
        load_decoder(name)
    except InputError as error:
        print(str(error).splitlines()[0], file=sys.stderr)
        print("refused")
    else:
        print("loaded")
"""
ERROR_CODES = {401: "GatedRepo", 403: "GatedRepo", 404: "EntryNotFound"}


@dataclass
class Hub:
    env: dict = field(default_factory=dict)
    commit: str = "a" * 40  # the newest
    refusals: dict = field(default_factory=dict)  # a repository, and the status with which it answers
    requests: list = field(default_factory=list)
    fetched: list = field(default_factory=list)


@pytest.fixture
def hub(install, tmp_path):
    repositories = {"ACE-Step/Ace-Step1.5": install, "ACE-Step/acestep-v15-xl-base": install / "acestep-v15-xl-base"}
    hub = Hub()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            hub.requests.append(self.path)
            repository, _, rest = self.path[1:].partition("/resolve/")
            revision, _, name = rest.partition("/")
            file = repositories.get(repository, tmp_path / "nowhere") / name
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
        hub.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        hub.env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        hub.env |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf" / "hub")}
        hub.env |= {"HF_HUB_ETAG_TIMEOUT": "86400", "HF_HUB_DOWNLOAD_TIMEOUT": "86400"}  # the machine may be busy
        yield hub
        server.shutdown()


@pytest.fixture
def load(hub, tmp_path):
    """Returns `loaded` or `refused` for each variant, and the errors."""

    def run(*variants):
        status, out, err = python("-c", LOAD, *variants, cwd=tmp_path, env=hub.env | {"PYTHONPATH": str(SCRIPT.parent)})
        assert status == 0, err
        return [line for line in out.splitlines() if line in ("loaded", "refused")], err

    return run


def snapshot_of(repository, commit, tmp_path):
    return tmp_path / f"hf/hub/models--ACE-Step--{repository}/snapshots" / commit


def test_only_the_needed_files_are_downloaded_and_then_the_hub_is_left_alone(hub, load, songs, xl_model, tmp_path):
    index = json.loads((xl_model / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {shard for key, shard in index.items() if not key.startswith("encoder.")}
    assert load("xl-base", "turbo", "xl-base")[0] == ["loaded"] * 3
    assert set(hub.fetched) - shards == {
        "config.json",
        "model.safetensors.index.json",
        "acestep-v15-turbo/config.json",
        "acestep-v15-turbo/model.safetensors",
    }
    assert len(hub.fetched) == len(set(hub.fetched))
    hub.requests.clear()
    cached = python(SCRIPT, "--tensor-dir", songs, "--max-steps", 1, "--device", "cpu", cwd=tmp_path, env=hub.env)
    assert cached.status == 0, cached.err
    assert not hub.requests


def test_an_older_snapshot_serves_while_the_hub_is_down(hub, load, model, tmp_path):
    shutil.copytree(model, snapshot_of("Ace-Step1.5", "a" * 40, tmp_path) / model.name)
    newer = snapshot_of("Ace-Step1.5", "b" * 40, tmp_path)
    (newer / model.name).mkdir(parents=True)
    (newer / model.name / "config.json").write_text("{}")  # it does not go with the older weights
    (newer.parent.parent / "refs").mkdir()
    (newer.parent.parent / "refs/main").write_text(newer.name)
    hub.refusals["ACE-Step/Ace-Step1.5"] = 503
    assert load("turbo")[0] == ["loaded"] and not hub.requests


def test_a_download_goes_on_from_the_commit_at_which_it_began(hub, load, xl_model, tmp_path):
    begun = snapshot_of("acestep-v15-xl-base", "a" * 40, tmp_path)
    begun.mkdir(parents=True)
    shutil.copy(xl_model / "config.json", begun)
    hub.commit = "b" * 40
    assert load("xl-base")[0] == ["loaded"] and "config.json" not in hub.fetched
    assert list(begun.parent.iterdir()) == [begun]


def test_each_refusal_is_called_what_it_is(hub, load):
    causes = {
        "base": (429, "too many requests"),
        "sft": (503, "the Hub is down"),
        "xl-sft": (401, "gated or private"),
        "xl-turbo": (403, "gated, and this account has no access"),
        "turbo-shift1": (404, "404"),
    }
    hub.refusals |= {f"ACE-Step/acestep-v15-{variant}": status for variant, (status, _) in causes.items()}
    outcomes, err = load(*causes)
    assert outcomes == ["refused"] * len(causes)
    errors = [line for line in err.splitlines() if line.startswith("cannot download config.json")]
    for error, (_, cause) in zip(errors, causes.values(), strict=True):
        assert cause in error


def test_prepare_downloads_only_what_it_needs(audio_install, hub, tmp_path):
    write_audio(tmp_path / "audio" / "a.wav")
    words = ["prepare", "audio", "--tensor-dir", "tensors", "--device", "cpu", "--instrumental"]
    result = python(SCRIPT, *words, cwd=tmp_path, env=hub.env)
    assert result.status == 0, result.err
    assert sorted(hub.fetched) == [
        *(f"Qwen3-Embedding-0.6B/{name}" for name in ("config.json", "model.safetensors", "tokenizer.json")),
        *(f"acestep-v15-turbo/{name}" for name in ("config.json", "model.safetensors", "silence_latent.pt")),
        "vae/config.json",
        "vae/diffusion_pytorch_model.safetensors",
    ]


def test_being_offline_is_explained(songs, tmp_path):
    env = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf" / "hub")}
    result = python(SCRIPT, "--tensor-dir", songs, cwd=tmp_path, env=env)
    assert result.status == 2 and "offline" in result.err.splitlines()[0] and "--checkpoint-dir" in result.err
    assert "Traceback" not in result.err

"""Devices, memory and many processes, as far as a CPU can show them."""

import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from acestep_lora import InputError, device, memory, train
from acestep_lora.acestep_lora import accumulate
from acestep_lora.decoder import Decoder
from acestep_lora.objective import flow_loss
from acestep_lora.start import prepare_run
from acestep_lora.state import TrainingState
from acestep_lora.tools.synthetic import SMALL, write_model, write_songs
from helpers import (
    SCRIPT,
    adapter_vector,
    checkpoint_steps,
    distance,
    edit_song,
    metrics,
    posix_only,
    python,
    same_adapter,
    training_process,
)


@pytest.mark.parametrize(
    ("kind", "ability", "expected"),
    [("cuda", (7, 5), "fp16"), ("cuda", (8, 0), "bf16"), ("mps", None, "fp16"), ("xpu", None, "bf16")]
    + [("cpu", True, "bf16"), ("cpu", False, "fp32")],
)
def test_the_automatic_precision(monkeypatch, kind, ability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda which: ability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    monkeypatch.setattr(device, "cpu_has_native_bf16", lambda: ability)
    assert device.choose_precision("auto", torch.device(kind))[0] == expected


def test_an_old_torch_on_a_mac_is_told_before_training(monkeypatch):
    monkeypatch.setattr(torch._C, "_dispatch_has_kernel_for_dispatch_key", lambda name, key: False)
    device.check_grad_scaler("bf16", torch.device("mps"))
    with pytest.raises(InputError, match="no GradScaler for MPS"):
        device.check_grad_scaler("fp16", torch.device("mps"))


def test_a_driver_without_cuda_in_torch_gets_a_warning(monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(device.shutil, "which", lambda name: name)
    device.choose_device("auto")
    assert "built without CUDA" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("group", "files"),
    [
        (
            "0::/a/b",
            {
                "a/memory.max": 900,
                "a/memory.current": 500,
                "a/memory.stat": "inactive_file 100",
                "a/b/memory.max": "max",
            },
        ),
        (
            "4:memory:/docker/x",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 500,
                "memory/memory.stat": "total_inactive_file 100",
            },
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, group, files):
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (files | {"proc/meminfo": "MemAvailable: 8 kB", "proc/self/cgroup": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert device.free_linux_memory(tmp_path) == 500
    (tmp_path / "proc/self/cgroup").unlink()
    assert device.free_linux_memory(tmp_path) == 8192


@pytest.mark.parametrize("kind", [{}, {"target_mlp": True}, {"adapter_type": "lokr", "lokr_weight_decompose": True}])
def test_the_estimate_is_a_little_above_what_a_layer_keeps(configure, tmp_path, kind):
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    songs, model = (
        write_songs(tmp_path / "long", [1000], 64, rows=100),
        write_model(tmp_path / "m", SMALL | {"num_hidden_layers": 8}),
    )
    with ExitStack() as stack:
        run = prepare_run(configure(tensor_dir=songs, model=model, **kind), None, None, stack)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            run.model.predict(run.data.window(0, 0).batches[0])
        for weight in run.model.decoder.parameters():
            kept.pop(weight.untyped_storage().data_ptr(), None)
        estimate = 8 * memory.layer_bytes(run.model.decoder, run.adapter, run.config, 500, 100, 4)
    assert 1 <= estimate / sum(storage.nbytes() for storage in kept.values()) < 1.35


def test_the_plan_checkpoints_more_as_memory_shrinks_and_changes_nothing(fit, tmp_path, monkeypatch, capsys):
    model, plans, free = write_model(tmp_path / "deeper", SMALL), [], 1_990_000
    monkeypatch.setattr(memory, "free_memory", lambda which: free)
    with pytest.raises(InputError, match="does not fit.*--quantize int8.*--chunk-duration"):
        while free := int(free * 0.85):
            assert same_adapter(fit(str(free), model=model, max_steps=2).adapter_path, next(tmp_path.glob("1*")))
            plans.append(int(capsys.readouterr().out.split("checkpointing ")[1].split()[0]))
    assert plans == sorted(plans) and (plans[0], plans[-1]) == (0, 4) and len(set(plans)) > 2


def test_the_longest_song_is_tried_at_the_start(fit, tmp_path, monkeypatch):
    unbroken, velocity, enough = fit("unbroken").adapter_path, Decoder.velocity, 2

    def short_of_memory(self, frames, *rest):
        if frames.shape[1] == 56 and self.checkpointed_layers < enough:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return velocity(self, frames, *rest)

    monkeypatch.setattr(Decoder, "velocity", short_of_memory)
    assert same_adapter(fit("recovers").adapter_path, unbroken)
    with pytest.raises(InputError, match="longest song, song_0003.pt.*--gradient-checkpointing"):
        fit(gradient_checkpointing=False)
    assert not (tmp_path / "run/metrics.jsonl").exists()


class OneDevice(TorchDispatchMode):
    """The meta device lets a CPU tensor join in where a GPU would refuse it. Reading a value fails there anyway."""

    operations = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        devices = {one.device.type for one in tree_leaves([args, kwargs]) if isinstance(one, torch.Tensor) and one.ndim}
        assert len(devices) <= 1, operation
        self.operations += "meta" in devices
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [{}, {"adapter_type": "lokr", "lokr_weight_decompose": True, "quantize": "int8"}])
def test_no_tensor_strays_to_the_cpu_and_no_batch_waits_for_the_device(configure, songs, kind):
    config = configure(batch_size=2, chunk_duration=0.9, cfg_ratio=0.5, preserve_dir=songs, ema_decay=0.9, **kind)
    with ExitStack() as stack:
        run, meta = prepare_run(config, None, None, stack), torch.device("meta")
        run.model.decoder.to(meta).checkpointed_layers = 1
        layers = run.adapter.layers.items()
        weights = {f"{name}.{part}": one for name, layer in layers for part, one in layer.factors().items()}
        run.model, run.state = dataclasses.replace(run.model, device=meta), TrainingState(weights, run.config, 9, None)
        with OneDevice() as watched:
            assert accumulate(run, flow_loss, run.data.window(0, 0)).is_meta
            run.state.optimizer.step()
            run.state.update_average()
    assert watched.operations > 1000


def test_training_starts_no_process(configure, monkeypatch):
    train(configure("imports", max_steps=1))
    for owner, name in ((os, "fork"), (subprocess, "Popen")):
        monkeypatch.setattr(owner, name, lambda *arguments, **options: pytest.fail("a process started"), raising=False)
    assert train(configure()).finished


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


@pytest.mark.parametrize("kind", ["lora", "lokr"])
def test_two_processes_with_accumulation_2_equal_one_with_4(cli, flags, songs, tmp_path, kind):
    write_songs(songs, [30, 41, 30, 56, 23, 19], 64)  # five to train on, so that one process gets none at the end
    words = [*flags, "--adapter-type", kind, "--epochs", 3, "--lr", 0.01, "--val-split", 0.1, "--ema-decay", 0.9]
    words += ["--noise-draws", 2, "--chunk-duration", 1, "--preserve-dir", songs]
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]
    status, out, err = python(*launch, SCRIPT, *words, "--gradient-accumulation", 2, env=LOOPBACK)
    assert status == 0 and out.count("Load this folder") == 1, err
    cli(*words, "--output-dir", tmp_path / "alone")
    assert distance(adapter_vector(tmp_path / "run"), adapter_vector(tmp_path / "alone")) < 1e-4
    for key in ("loss", "val_loss"):
        ours, alone = ([line[key] for line in metrics(tmp_path / name, key)] for name in ("run", "alone"))
        assert ours == pytest.approx(alone, rel=1e-4) and ours


@posix_only
def test_processes_agree_on_skips_and_stops_and_resume_exactly(flags, songs, tmp_path, monkeypatch):
    edit_song(songs / "song_0001.pt", target_latents=lambda old: old * 1e30)
    words = [SCRIPT, *flags, "--epochs", 25, "--gradient-accumulation", 1, "--resume-from", "latest"]

    def both(name, stop=False):
        """The second has a folder of its own, as on another machine."""
        for key, value in (
            {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()} | LOOPBACK
        ).items():
            monkeypatch.setenv(key, str(value))
        command = [str(word) for word in (sys.executable, *words, "--output-dir", tmp_path / "unused")]
        second = subprocess.Popen(command, env=os.environ | {"RANK": "1"})
        monkeypatch.setenv("RANK", "0")
        first = training_process([*words, "--output-dir", tmp_path / name], tmp_path / name)
        if stop:
            second.send_signal(signal.SIGTERM)
        assert "not finite for song_0001.pt" in first.communicate(timeout=200)[0] or stop
        return first.returncode, second.wait(timeout=60)

    assert both("run", stop=True) == (143, 143) and not (tmp_path / "run/final").exists()
    assert both("run") == both("unbroken") == (0, 0)
    assert same_adapter(tmp_path / "run", tmp_path / "unbroken") and not (tmp_path / "unused").exists()
    assert metrics(tmp_path / "run") == metrics(tmp_path / "unbroken")
    last = tmp_path / f"run/checkpoints/step_{checkpoint_steps(tmp_path / 'run')[-1]:06d}/state.json"
    assert json.loads(last.read_text())["progress"]["skipped"] == 25


def test_processes_in_different_precisions_are_refused(fit, monkeypatch):
    def from_first(self, action):
        result = action()
        return result | {"precision": "fp16"} if isinstance(result, dict) else result

    monkeypatch.setattr(device.Peers, "from_first", from_first)
    with pytest.raises(InputError, match="the processes differ in precision;"):
        fit()

"""Devices and many processes, as far as a CPU and stand-ins for a device's answers can show them."""

import json
import signal
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from acestep_lora import InputError, device
from acestep_lora.tools.synthetic import write_songs
from helpers import (
    SCRIPT,
    Command,
    adapter_vector,
    checkpoint_steps,
    distance,
    edit_song,
    metrics,
    posix_only,
    python,
    same_adapter,
)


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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


def two_processes(words, tmp_path, name):
    """The second has a folder of its own, as on another machine."""
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()} | LOOPBACK
    for log in tmp_path.glob("log_*"):
        log.unlink()
    return [
        Command([*words, "--output-dir", tmp_path / folder], tmp_path / f"log_{rank}", env | {"RANK": rank})
        for rank, folder in enumerate([name, "unused"])
    ]


@pytest.mark.parametrize("kind", ["lora", "lokr"])
def test_two_processes_with_accumulation_2_equal_one_with_4(cli, flags, songs, tmp_path, kind):
    write_songs(songs, [30, 41, 30, 56, 23, 19], 64)  # five to train on, so that one process gets none at the end
    words = [*flags, "--adapter-type", kind, "--epochs", 3, "--lr", 0.01, "--val-split", 0.1, "--ema-decay", 0.9]
    words += ["--noise-draws", 2, "--chunk-duration", 1, "--preserve-dir", songs, "--target-modules", "q_proj"]
    if kind == "lora":
        torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
        status, out, err = python(*torchrun.split(), SCRIPT, *words, "--gradient-accumulation", 2, env=LOOPBACK)
        assert status == 0 and out.count("Done after") == 1, err
    else:
        processes = two_processes([*words, "--gradient-accumulation", 2, "--offload-layers", 2], tmp_path, "run")
        assert [process.status() for process in processes] == [0, 0]
    cli(*words, "--output-dir", tmp_path / "alone")
    assert distance(adapter_vector(tmp_path / "run"), adapter_vector(tmp_path / "alone")) < 1e-4
    for key in ("loss", "val_loss"):
        ours, alone = ([line[key] for line in metrics(tmp_path / name, key)] for name in ("run", "alone"))
        assert ours == pytest.approx(alone, rel=1e-4) and ours


@posix_only
def test_processes_agree_on_skips_and_stops_and_resume_exactly(flags, songs, tmp_path):
    edit_song(songs / "song_0001.pt", target_latents=lambda old: old * 1e30)
    words = [*flags, "--epochs", 15, "--gradient-accumulation", 1, "--resume-from", "latest"]
    first, second = two_processes(words, tmp_path, "run")
    first.wait_for("step 1/")
    second.send(signal.SIGTERM)
    assert (first.status(), second.status()) == (143, 143) and not (tmp_path / "run/final").exists()
    for name in ("run", "unbroken"):
        first, second = two_processes(words, tmp_path, name)
        assert (first.status(), second.status()) == (0, 0) and "not finite for song_0001.pt" in first.output
    assert same_adapter(tmp_path / "run", tmp_path / "unbroken") and not (tmp_path / "unused").exists()
    assert metrics(tmp_path / "run") == metrics(tmp_path / "unbroken")
    last = tmp_path / f"run/checkpoints/step_{checkpoint_steps(tmp_path / 'run')[-1]:06d}/state.json"
    assert json.loads(last.read_text())["progress"]["skipped"] == 15


def test_when_the_first_process_is_killed_the_others_name_no_checkpoint(flags, tmp_path):
    first, second = two_processes([*flags, "--epochs", 100000, "--keep-last", 1], tmp_path, "run")
    first.wait_for("step 1/").process.kill()
    assert second.status() != 0 and "checkpoint is" not in second.output


def test_processes_in_different_precisions_are_refused(fit, monkeypatch):
    monkeypatch.setattr(device.Peers, "gather", lambda self, items: [*items, items[0] | {"precision": "fp16"}])
    with pytest.raises(InputError, match="the processes differ in precision;"):
        fit()


@pytest.mark.parametrize(
    ("name", "major", "architecture", "expected", "reason"),
    [
        ("Tesla T4", 7, None, "fp16", "capability 7"),
        ("NVIDIA GeForce RTX 3060", 8, None, "bf16", "capability 8"),
        ("NVIDIA GeForce GTX 1660 SUPER", 7, None, "fp32", "NaN in fp16"),
        ("AMD Radeon RX 6800", 10, "gfx1030", "fp16", "gfx1030 has no"),
        ("AMD Radeon VII", 9, "gfx906:sramecc+:xnack-", "fp16", "gfx906 has no"),
        ("AMD Radeon RX 7900 XTX", 11, "gfx1100", "bf16", "gfx1100 has native"),
        ("AMD Instinct MI250X", 9, "gfx90a:sramecc+:xnack-", "bf16", "gfx90a has native"),
    ],
)
def test_the_automatic_precision_of_a_card(monkeypatch, name, major, architecture, expected, reason):
    card = SimpleNamespace(name=name, major=major, minor=0, gcnArchName=architecture)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda which: card)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.version, "hip", architecture and "6.4")
    precision, told = device.choose_precision("auto", torch.device("cuda"))
    assert precision == expected and reason in told


@pytest.mark.parametrize(
    ("kind", "has_bf16", "expected"),
    [("mps", False, "fp16"), ("xpu", False, "bf16"), ("cpu", True, "bf16"), ("cpu", False, "fp32")],
)
def test_the_automatic_precision_elsewhere(monkeypatch, kind, has_bf16, expected):
    monkeypatch.setattr(device, "cpu_has_native_bf16", lambda: has_bf16)
    assert device.choose_precision("auto", torch.device(kind))[0] == expected


def test_what_a_mac_lacks_is_told_before_training(monkeypatch):
    mps = torch.device("mps")
    monkeypatch.setattr(torch._C, "_dispatch_has_kernel_for_dispatch_key", lambda name, key: False)
    device.check_kernels(mps, "bf16", "adamw")
    with pytest.raises(InputError, match="no GradScaler for MPS"):
        device.check_kernels(mps, "fp16", "adamw")
    with pytest.raises(InputError, match="adamw8bit has no kernel for MPS"):
        device.check_kernels(mps, "bf16", "adamw8bit")


@pytest.mark.parametrize("kind", ["xpu", "cuda"])
def test_a_gpu_that_shares_the_hosts_memory_has_what_the_host_has(monkeypatch, kind):
    def unsupported(which):
        raise RuntimeError("The device does not support querying the available free memory")

    monkeypatch.setattr(torch.xpu, "mem_get_info", unsupported)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda which: SimpleNamespace(is_integrated=1))
    monkeypatch.setattr(device, "free_host_memory", lambda: 123)
    assert device.free_memory(torch.device(kind)) == 123


def test_torch_still_has_its_private_names():
    """The others are used by test_fast.py's tests of the sliding flash call and of compiling."""
    assert device.cpu_has_native_bf16() in (True, False) and device.has_grad_scaler("CPU")
    assert device.is_compiler_error(torch._dynamo.exc.Unsupported("")) and not device.is_compiler_error(RuntimeError())
    declared = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text(encoding="utf-8")
    assert "def _cuda_releasePool(" in declared
    assert "def _cuda_endAllocateToPool(" in declared or "def _cuda_endAllocateCurrentStreamToPool(" in declared


@pytest.mark.parametrize(("platform", "expected"), [("win32", 5), ("darwin", 6)])
def test_the_hosts_free_memory_elsewhere(monkeypatch, platform, expected):
    monkeypatch.setattr(device.psutil, "virtual_memory", lambda: SimpleNamespace(total=9, available=5))
    monkeypatch.setattr(device, "sys", SimpleNamespace(platform=platform))
    assert device.free_host_memory() == expected

"""How much memory is free, from stand-ins for each system's answers."""

from types import SimpleNamespace

import pytest
import torch

from acestep_lora.speed import hardware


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
    assert hardware.free_linux_memory(tmp_path) == 500
    (tmp_path / "proc/self/cgroup").unlink()
    assert hardware.free_linux_memory(tmp_path) == 8192


@pytest.mark.parametrize("kind", ["xpu", "cuda"])
def test_a_gpu_that_shares_the_hosts_memory_has_what_the_host_has(monkeypatch, kind):
    def unsupported(which):
        raise RuntimeError("The device does not support querying the available free memory")

    monkeypatch.setattr(torch.xpu, "mem_get_info", unsupported)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda which: SimpleNamespace(is_integrated=1))
    monkeypatch.setattr(hardware, "free_host_memory", lambda: 123)
    assert hardware.free_memory(torch.device(kind)) == 123


@pytest.mark.parametrize(("platform", "expected"), [("win32", 5), ("darwin", 6)])
def test_the_hosts_free_memory_elsewhere(monkeypatch, platform, expected):
    monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda: SimpleNamespace(total=9, available=5))
    monkeypatch.setattr(hardware, "sys", SimpleNamespace(platform=platform))
    assert hardware.free_host_memory() == expected

"""How much memory a device has, and the settings of CUDA that a run changes and puts back."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from ..runtime import process_info, select_device

LAST_UNSAFE_CUDNN = 91500  # up to 9.15.0, its attention reads illegal memory inside a CUDA graph
CUDA_RESERVE_BYTES = 256 * 2**20  # cuBLAS and cuDNN take memory outside torch's allocator


def has_own_memory(device: torch.device) -> bool:
    """False where the device shares the host's memory, so that moving weights to the host would free nothing."""
    if device.type == "cuda":
        return not torch.cuda.get_device_properties(device).is_integrated
    if device.type == "xpu":
        # Intel's integrated GPUs are the ones that cannot tell their free memory.
        with contextlib.suppress(RuntimeError):
            return torch.xpu.mem_get_info(device)[1] > 0
    return False


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still allocate."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if not has_own_memory(device):
        return free_host_memory() // process_info().local_world_size
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    ceiling = free + module.memory_reserved(device)
    if device.type == "cuda":
        ceiling = min(ceiling - CUDA_RESERVE_BYTES, int(total * torch.cuda.get_per_process_memory_fraction(device)))
    return max(0, ceiling - module.memory_allocated(device))


def free_host_memory() -> int:
    if sys.platform == "linux":
        return free_linux_memory(Path("/"))
    memory = psutil.virtual_memory()
    # macOS fills its memory with caches and compresses on demand, so what it calls available is far too little.
    return memory.total * 2 // 3 if sys.platform == "darwin" else memory.available


def free_linux_memory(root: Path) -> int:
    """The least of what the machine and each enclosing container can give."""
    machine_kib = re.findall(r"MemAvailable:\s*(\d+)", (root / "proc/meminfo").read_text())[0]
    figures = [int(machine_kib) * 1024]
    groups_file = root / "proc/self/cgroup"
    groups = groups_file.read_text() if groups_file.exists() else ""
    for controller, group in re.findall(r"(?m)^\d+:(memory)?:/(.*)$", groups):
        for level in (Path(group), *Path(group).parents):
            # A level may be hidden inside a container, or have "max" as its limit.
            with contextlib.suppress(OSError, ValueError):
                figures.append(free_in_cgroup(root / "sys/fs/cgroup" / controller / level, bool(controller)))
    return min(figures)


def free_in_cgroup(folder: Path, is_version_1: bool) -> int:
    """The file cache counts as free, because the system gives it up on demand."""
    limit = int((folder / ("memory.limit_in_bytes" if is_version_1 else "memory.max")).read_text())
    used = int((folder / ("memory.usage_in_bytes" if is_version_1 else "memory.current")).read_text())
    prefix = "total_" if is_version_1 else ""
    caches = re.findall(rf"(?m)^{prefix}(?:in)?active_file (\d+)", (folder / "memory.stat").read_text())
    return limit - used + sum(map(int, caches))


def has_safe_cudnn() -> bool:
    try:
        return (torch.backends.cudnn.version() or 0) > LAST_UNSAFE_CUDNN
    except RuntimeError:  # if any visible card is too old for this cuDNN, even one that the run does not use
        return False


@contextlib.contextmanager
def use_device(device: torch.device) -> Iterator[None]:
    """Selects the device for the run. On CUDA it also caps the allocator, or Windows spills into system memory."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(select_device(device))
        if device.type == "cuda" and not has_safe_cudnn():
            undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)
        if device.type == "cuda" and has_own_memory(device):
            callers_cap = torch.cuda.get_per_process_memory_fraction(device)
            undo.callback(torch.cuda.set_per_process_memory_fraction, callers_cap, device)
            cap_bytes = free_memory(device) + torch.cuda.memory_allocated(device)
            torch.cuda.set_per_process_memory_fraction(cap_bytes / torch.cuda.mem_get_info(device)[1], device)
        yield

"""The hardware: which device, which precision, how much memory, and the other processes under torchrun."""

import atexit
import contextlib
import ctypes
import datetime
import functools
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .console import InputError, warn
from .options import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
Result = TypeVar("Result")


def choose_device(name: str) -> torch.device:
    available = [kind for kind in ("cuda", "xpu", "mps") if torch.get_device_module(kind).is_available()] + ["cpu"]
    if name != "cpu" and not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        warn("there is an NVIDIA driver, but this PyTorch was built without CUDA; get its CUDA build from pytorch.org")
    match = re.fullmatch(r"([a-z]+)(?::(\d+))?", available[0] if name == "auto" else name.lower())
    if not match or match[1] not in available:
        raise InputError(f"--device {name} is not available; this machine offers {', '.join(available)}")
    if match[1] in ("cpu", "mps"):
        return torch.device(match[1])
    index, count = int(match[2] or os.environ.get("LOCAL_RANK", 0)), torch.get_device_module(match[1]).device_count()
    if index >= count:
        raise InputError(f"there is no {match[1]}:{index}; this machine has {count}, numbered from 0")
    return torch.device(match[1], index)


def cpu_has_native_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def choose_precision(name: Precision, device: torch.device) -> tuple[Precision, str]:
    """The precision and the reason for it."""
    if name == "bf16" and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        warn("this card only emulates bf16, which is slow; --precision fp16 is native")
    if name != "auto":
        return name, "as asked"
    if device.type == "cuda":  # is_bf16_supported() is also true of cards that only emulate it
        major, minor = torch.cuda.get_device_capability(device)
        return ("bf16" if major >= 8 else "fp16"), f"compute capability {major}.{minor}; bf16 is native from 8"
    if device.type == "cpu":
        return (
            ("bf16", "this CPU has native bf16") if cpu_has_native_bf16() else ("fp32", "this CPU has no native bf16")
        )
    return ("fp16", "MPS is fastest in it") if device.type == "mps" else ("bf16", "XPU has native bf16")


def check_grad_scaler(precision: Precision, device: torch.device) -> None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if precision == "fp16" and device.type == "mps" and not has_kernel("aten::_amp_update_scale_", "MPS"):
        raise InputError(f"torch {torch.__version__} has no GradScaler for MPS; upgrade it, or add --precision bf16")


def work_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype | None:
    """fp32 where a CPU would only emulate 16-bit matrix products, at a third of the speed or far less."""
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_native_bf16())
    return torch.float32 if device.type == "cpu" and not native else None


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still allocate."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if device.type != "cpu":
        module = torch.get_device_module(device)
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    if sys.platform == "linux":
        return free_linux_memory(Path("/"))
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its size first, the available bytes third
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[2]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 2 // 3  # macOS reports no free figure


def free_linux_memory(root: Path) -> int:
    """The least of what the machine and each enclosing container can give, counting their file cache as free."""
    free = int(re.findall(r"MemAvailable:\s*(\d+)", (root / "proc/meminfo").read_text())[0]) * 1024
    groups = root / "proc/self/cgroup"
    for version_1, group in re.findall(r"(?m)^\d+:(memory)?:/(.*)$", groups.read_text() if groups.exists() else ""):
        names = ("memory.limit_in_bytes", "memory.usage_in_bytes") if version_1 else ("memory.max", "memory.current")
        for level in (Path(group), *Path(group).parents):
            with contextlib.suppress(OSError, ValueError):  # no such level inside a container, or the limit is "max"
                folder = root / "sys/fs/cgroup" / version_1 / level
                limit, used = (int((folder / name).read_text()) for name in names)
                pattern = rf"(?m)^{'total_' if version_1 else ''}(?:in)?active_file (\d+)"
                free = min(
                    free, limit - used + sum(map(int, re.findall(pattern, (folder / "memory.stat").read_text())))
                )
    return free


@functools.cache
def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_pages() -> None:
    """By default glibc returns them after each step on a CPU, and fetching them again takes a tenth of the time."""
    if libc := glibc():
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)


def return_freed_pages() -> None:
    """Holes in glibc's heap stay resident otherwise: a gigabyte after loading, and another after a long song."""
    if libc := glibc():
        libc.malloc_trim(0)


@contextlib.contextmanager
def claimed(device: torch.device) -> Iterator[None]:
    """Selects the device, and afterwards gives the caller back its random state."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type != "cpu":
            module = torch.get_device_module(device)
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        if device.type in ("cuda", "xpu"):
            stack.enter_context(module.device(device))
        if device.type == "cuda":  # without a cap, Windows spills into system memory and crawls
            before = torch.cuda.get_per_process_memory_fraction(device)
            stack.callback(torch.cuda.set_per_process_memory_fraction, before, device)
            free, total = torch.cuda.mem_get_info(device)
            torch.cuda.set_per_process_memory_fraction(
                min(before, (free + torch.cuda.memory_reserved()) / total), device
            )
        yield


def seed_torch(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "xpu", "mps"):
        torch.get_device_module(device).manual_seed(seed)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA and XPU have an exception type for it."""
    phrases = r"out of memory|can't allocate memory|not enough memory"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and re.search(phrases, str(error)) is not None
    )


@dataclass(frozen=True)
class Peers:
    """This process among those that torchrun started. Alone, every exchange does nothing."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "Peers":
        if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
            return cls(device)
        if not dist.is_initialized():
            backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
            # Long, because the others wait while the first process downloads, saves or makes previews.
            dist.init_process_group("xccl" if device.type == "xpu" else backend, timeout=datetime.timedelta(hours=2))
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        return cls(device, dist.get_rank(), dist.get_world_size())

    def sum(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        return flag if self.count == 1 else bool(self.sum(torch.tensor(float(flag), device=self.device)))

    def from_first(self, action: Callable[[], Result]) -> Result:
        """Runs on the first process and gives all its result or its InputError, so they need no shared disk."""
        if self.count == 1:
            return action()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except InputError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]

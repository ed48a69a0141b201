"""The hardware: which device, which precision, how much memory, and the other processes under torchrun."""

import atexit
import contextlib
import ctypes
import datetime
import platform
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from .console import InputError, launch, warn
from .options import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU = torch.device("cpu")
AMD_WITH_BF16 = re.compile(r"gfx(908|90a|9[4-9]\d|1[1-9]\d\d)")  # CDNA, and RDNA from its third generation
LAST_UNSAFE_CUDNN = 91500  # up to 9.15.0, its attention reads illegal memory inside a CUDA graph
CUDA_RESERVE_BYTES = 256 * 2**20  # cuBLAS and cuDNN take memory outside torch's allocator
Result = TypeVar("Result")


def choose_device(name: str) -> torch.device:
    available = [kind for kind in ("cuda", "xpu", "mps") if torch.get_device_module(kind).is_available()]
    available.append("cpu")
    if name != "cpu" and not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        warn("there is an NVIDIA driver, but this PyTorch was built without CUDA; get its CUDA build from pytorch.org")
    match = re.fullmatch(r"(?P<kind>[a-z]+)(:(?P<index>\d+))?", available[0] if name == "auto" else name.lower())
    if not match or match["kind"] not in available:
        raise InputError(f"--device {name} is not available; this machine offers {', '.join(available)}")
    kind = match["kind"]
    if kind in ("cpu", "mps"):
        return torch.device(kind)
    index = int(match["index"] or launch().local_rank)
    count = torch.get_device_module(kind).device_count()
    if index >= count:
        raise InputError(f"there is no {kind}:{index}; this machine has {count}, numbered from 0")
    return torch.device(kind, index)


# Precision


def best_cuda_precision(device: torch.device) -> tuple[Precision, str]:
    """torch.cuda.is_bf16_supported() is no guide, because it is also true of cards that only emulate bf16."""
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        architecture = card.gcnArchName.partition(":")[0]
        if AMD_WITH_BF16.fullmatch(architecture):
            return "bf16", f"{architecture} has native bf16"
        return "fp16", f"{architecture} has no native bf16"
    if re.search(r"GTX 16\d\d", card.name):
        return "fp32", "GTX 16xx cards are reported to give NaN in fp16"
    reason = f"compute capability {card.major}.{card.minor}; bf16 is native from 8"
    return ("bf16" if card.major >= 8 else "fp16"), reason


def best_precision(device: torch.device) -> tuple[Precision, str]:
    if device.type == "cuda":
        return best_cuda_precision(device)
    if device.type == "mps":
        return "fp16", "MPS is fastest in it"
    if device.type == "xpu":
        return "bf16", "XPU has native bf16"
    if cpu_has_native_bf16():
        return "bf16", "this CPU has native bf16"
    return "fp32", "this CPU has no native bf16"


def choose_precision(name: Precision, device: torch.device) -> tuple[Precision, str]:
    """The precision and the reason for it."""
    best, reason = best_precision(device)
    if name == "auto":
        return best, reason
    if name == "bf16" and best != "bf16" and device.type == "cuda":
        warn(f"this card only emulates bf16, which is slow; try --precision {best}")
    return name, "as asked"


def check_kernels(device: torch.device, precision: Precision, optimizer_type: str) -> None:
    if device.type != "mps":
        return
    if optimizer_type == "adamw8bit":
        raise InputError("--optimizer-type adamw8bit has no kernel for MPS; leave it out")
    if precision == "fp16" and not has_grad_scaler("MPS"):
        raise InputError(f"torch {torch.__version__} has no GradScaler for MPS; upgrade it, or add --precision bf16")


def emulates(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this is a CPU without 16-bit matrix products, where they run at a third of fp32's speed or far less."""
    is_native = dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_native_bf16())
    return device.type == "cpu" and not is_native


# Memory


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
        return free_host_memory() // launch().local_processes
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


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # Only torch's own allocators for CUDA and XPU have an exception type for it.
    phrases = (
        r"out of memory|can(no|')t allocate memory|not enough memory|paging file is too small|alloc(ation)?_failed"
    )
    return isinstance(error, RuntimeError | OSError) and re.search(phrases, str(error), re.IGNORECASE) is not None


def return_freed_pages() -> None:
    """Holes in glibc's heap stay resident otherwise: a gigabyte after loading, and another after a long song."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


# Leaving the caller's process as it was


@contextlib.contextmanager
def claimed(device: torch.device) -> Iterator[None]:
    """Selects the device for the run. On CUDA it also caps the allocator, or Windows spills into system memory."""
    with contextlib.ExitStack() as undo:
        if device.type in ("cuda", "xpu"):
            undo.enter_context(torch.get_device_module(device).device(device))
        if device.type == "cuda" and (torch.backends.cudnn.version() or 0) <= LAST_UNSAFE_CUDNN:
            undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)
        if device.type == "cuda" and has_own_memory(device):
            callers_cap = torch.cuda.get_per_process_memory_fraction(device)
            undo.callback(torch.cuda.set_per_process_memory_fraction, callers_cap, device)
            cap_bytes = free_memory(device) + torch.cuda.memory_allocated(device)
            torch.cuda.set_per_process_memory_fraction(cap_bytes / torch.cuda.mem_get_info(device)[1], device)
        yield


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Inside, torch's random numbers follow from the seed. Afterwards the caller's streams go on where they were."""
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        if device.type in ("cuda", "xpu", "mps"):
            module = torch.get_device_module(device)
            undo.callback(module.set_rng_state, module.get_rng_state(device), device)
            module.manual_seed(seed)
        yield


# Every private name of torch that the trainer uses. Each has a test that fails when torch moves it.


def cpu_has_native_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def has_grad_scaler(backend: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_amp_update_scale_", backend)


def sliding_flash(q: Tensor, k: Tensor, v: Tensor, reach: int) -> Tensor:
    """scaled_dot_product_attention has no argument for this kernel's reach."""
    length = q.shape[1]
    return torch.ops.aten._flash_attention_forward(
        q, k, v, None, None, length, length, 0.0, False, False, window_size_left=reach, window_size_right=reach
    )[0]


def release_graph_pool(pool: Any) -> None:
    """After a broken capture, the allocator keeps the pool, and in some versions believes that the capture goes on."""
    # The first name is that of torch 2.7.
    for name in ("_cuda_endAllocateCurrentStreamToPool", "_cuda_endAllocateToPool", "_cuda_releasePool"):
        with contextlib.suppress(RuntimeError, AttributeError):
            getattr(torch._C, name)(torch.cuda.current_device(), pool)


@contextlib.contextmanager
def compiling_for_all_lengths() -> Iterator[None]:
    # There are two kinds of layer, each with and without gradients, the adapter, and a one-row condition.
    enough_variants = torch._dynamo.config.patch(recompile_limit=128)
    # Sizes that are equal by chance in the first song must not be assumed equal in all.
    no_chance_sizes = torch.fx.experimental._config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with enough_variants, no_chance_sizes:
        yield


def is_compiler_error(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


# The other processes


@dataclass(frozen=True)
class Peers:
    """This process among those that torchrun started. Alone, every exchange does nothing."""

    rank: int = 0
    count: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "Peers":
        if launch().processes == 1:
            return cls()
        if not dist.is_initialized():
            backend = "xccl" if device.type == "xpu" else "gloo"
            if device.type == "cuda" and dist.is_nccl_available():
                backend = "nccl"
            # The timeout is long because the others wait while the first process downloads or makes previews.
            dist.init_process_group(backend, timeout=datetime.timedelta(hours=2))
            atexit.register(leave_process_group)
        return cls(dist.get_rank(), dist.get_world_size())

    def sum_in_place(self, tensor: Tensor) -> None:
        if self.count > 1:
            dist.all_reduce(tensor)

    def gather(self, items: list[Result]) -> list[Result]:
        """The items of all processes."""
        if self.count == 1:
            return items
        lists: list[Any] = [None] * self.count
        dist.all_gather_object(lists, items)
        return [item for one_list in lists for item in one_list]

    def any(self, flag: bool) -> bool:
        return any(self.gather([flag]))

    def on_rank_zero(self, action: Callable[[], Result]) -> Result:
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


def leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()

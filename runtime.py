"""What a run needs from its surroundings: errors, the terminal, the disk, the device, other processes and signals.

This file knows no song, adapter, event or setting.
"""

import atexit
import contextlib
import ctypes
import datetime
import difflib
import importlib.util
import io
import json
import logging
import os
import platform
import re
import shlex
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

Result = TypeVar("Result")
Precision = Literal["auto", "fp32", "bf16", "fp16"]
CPU = torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MAX_TEXT_BYTES = 64 * 2**20  # a dataset list with the lyrics of 10,000 songs takes a third of it


class InputError(ValueError):
    """Wrong usage or input, found before any training. The command exits with 2."""


class RunError(RuntimeError):
    """A run that started and could not go on. The command exits with 1."""


def require_extra(extra: str, packages: list[str], needed_for: str) -> None:
    """Raise if a package is missing, and name the extra that installs it."""
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        remedy = f'in the project\'s folder, run: pip install ".[{extra}]"'
        raise InputError(f"{needed_for} needs {listing(missing)}; {remedy}")


def import_bitsandbytes_offline() -> None:
    """Import bitsandbytes, if it is installed, before PEFT, LyCORIS or diffusers do so unasked.

    On a CPU with AVX-512 BF16, its import downloads native code for 4-bit layers from the Hub, which nothing here uses.
    It does that through the `kernels` package, so that package is hidden for the moment.
    """
    if "bitsandbytes" in sys.modules:
        return
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")  # it would advise installing `kernels`
    try:
        # If bitsandbytes is missing or broken, the code that needs it says so.
        with silenced(logger), contextlib.suppress(Exception):
            import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


# The terminal

# Captions and file names could otherwise move the cursor or recolour the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
LINE_BREAKS = re.compile(r"[\n\u2028\u2029]")


def escaped(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def inline(name: object) -> str:
    """Return a name with its line breaks escaped, so that it cannot pass for a line of our own."""
    return LINE_BREAKS.sub(escaped, str(name))


def write_line(text: str, stream: TextIO) -> None:
    """Print a line above any progress bar, with control characters escaped."""
    encoding = stream.encoding or "utf-8"
    text = CONTROL_CHARACTERS.sub(escaped, text)
    # Ctrl-C also ends a `| tee`, and the broken pipe must not cost the save that follows.
    with contextlib.suppress(OSError):
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()


def say(text: str) -> None:
    """Print a line of news, on rank 0."""
    if process_info().rank == 0:
        write_line(text, sys.stdout)


IS_VERBOSE = ContextVar("is_verbose", default=True)  # a training run turns this off, unless it has --verbose


def detail(text: str) -> None:
    """Print a line that a training run shows only with --verbose."""
    if IS_VERBOSE.get():
        say(text)


@contextlib.contextmanager
def verbosity(is_verbose: bool) -> Iterator[None]:
    token = IS_VERBOSE.set(is_verbose)
    try:
        yield
    finally:
        IS_VERBOSE.reset(token)


def warn(text: str) -> None:
    """Print a warning, on rank 0."""
    if process_info().rank == 0:
        write_line(f"warning: {text}", sys.stderr)


@contextlib.contextmanager
def silenced(logger: logging.Logger) -> Iterator[None]:
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def progress_bar(items: Iterable | None, description: str, **options: object) -> tqdm:
    shown = process_info().rank == 0 and sys.stderr.isatty()
    return tqdm(items, desc=description, disable=not shown, leave=False, dynamic_ncols=True, **options)  # type: ignore


def suggestion(word: str, choices: Iterable[str]) -> str:
    return f"the nearest valid one is {difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]}"


def listing(names: Iterable[str], limit: int = 6) -> str:
    """Join names with commas, and count those beyond the limit."""
    names = [inline(name) for name in names]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def format_size(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.1f} MiB"


def format_command(words: list[str]) -> str:
    """Return a command as it must be typed. On Windows, one that needs quotes is given for PowerShell."""
    if sys.platform != "win32":
        return shlex.join(words)
    if all(re.fullmatch(r"[\w.:\\/-]+", word) for word in words):
        return " ".join(words)
    # PowerShell takes curly quotes for straight ones.
    quoted = ["'" + re.sub("(['\u2018-\u201b])", r"\1\1", word) + "'" for word in words]
    return f"In PowerShell:\n& {' '.join(quoted)}"


# The disk


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return a path that a user typed, made absolute and with ~ expanded."""
    return Path(os.path.expanduser(path)).absolute()


def short_path(path: str | os.PathLike[str]) -> str:
    """Return a path as a user would type it here: relative if it lies inside the current folder, and else absolute."""
    absolute = Path(os.path.abspath(path))
    if not absolute.is_relative_to(Path.cwd()):
        return str(absolute)
    relative = str(absolute.relative_to(Path.cwd()))
    return os.path.join(".", relative) if relative.startswith(("-", "~")) else relative


def retry_if_locked(action: Callable[..., Result], *arguments: Any) -> Result:
    """Call a file operation, and retry for five seconds while another program holds the file.

    On Windows a virus scanner, a sync client or a viewer may hold any file for a moment.
    """
    for pause_seconds in (0.05, 0.1, 0.2, 0.4, 0.8, 1.5, 2):
        with contextlib.suppress(PermissionError):
            return action(*arguments)
        time.sleep(pause_seconds)
    try:
        return action(*arguments)
    except PermissionError as error:
        cause = "it is open in another program, or protected; close that program, or check the permissions"
        raise PermissionError(error.errno, cause, error.filename2 or error.filename) from error


def read_text(path: Path, errors: str = "strict") -> str:
    """Read a text file in any Unicode form, such as the UTF-16 that Notepad and PowerShell write."""
    content = text_bytes(path)
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), errors).read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from error


def text_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for text; shorten or remove it")
        return retry_if_locked(path.read_bytes)
    except PermissionError as error:  # its message has the remedy
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path and its permissions") from error


def read_json(path: Path, remedy: str = "mend it or get it again") -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); {remedy}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object, in curly brackets; {remedy}")
    return content


def is_lfs_pointer(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(23) == b"version https://git-lfs"
    return False


# The device and the precision

BUILD_FOR_OLD_CARDS = "torch 2.14 for CUDA 12.6 (later versions have no such build)"
AMD_WITH_BF16 = re.compile(r"gfx(908|90a|9[4-9]\d|1[1-9]\d\d)")  # CDNA, and RDNA from its third generation


def choose_device(name: str) -> torch.device:
    """Return the device that --device names. `auto` takes the first of CUDA, XPU, MPS and the CPU."""
    available = [kind for kind in ("cuda", "xpu", "mps") if torch.get_device_module(kind).is_available()]
    available.append("cpu")
    wanted = available[0] if name.lower() == "auto" else name.lower()
    if name.lower() != "cpu" and wanted.startswith(("cpu", "cuda")) and "cuda" not in available:
        check_no_card_is_missed()
    match = re.fullmatch(r"(?P<kind>[a-z]+)(:(?P<index>\d+))?", wanted)
    if not match or match["kind"] not in available:
        raise InputError(f"--device {name} is not available; this machine offers {', '.join(available)}")
    kind = match["kind"]
    if kind in ("cpu", "mps"):
        return torch.device(kind)
    index = int(match["index"] or process_info().local_rank)
    count = torch.get_device_module(kind).device_count()
    if index >= count:
        raise InputError(f"there is no {kind}:{index}; this machine has {count}, numbered from 0")
    if kind == "cuda" and not torch.version.hip:
        check_architecture(index)
    return torch.device(kind, index)


def check_no_card_is_missed() -> None:
    """Raise if this machine has an NVIDIA driver that torch cannot use. On the CPU a run would take weeks."""
    is_hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden_on_purpose or not shutil.which("nvidia-smi"):
        return
    problem = "this PyTorch was built without CUDA; get its CUDA build from pytorch.org"
    if torch.backends.cuda.is_built():
        problem = (
            f"PyTorch cannot use it. It may be too old for CUDA {torch.version.cuda}; "
            f"update the driver, or install {BUILD_FOR_OLD_CARDS} from pytorch.org"
        )
    raise InputError(
        f"there is an NVIDIA driver, but {problem}. To use the CPU, where training takes weeks, add --device cpu"
    )


def check_architecture(index: int) -> None:
    """Raise if torch has no kernels for this card.

    A kernel for sm_80 runs on every 8.x card, and one for compute_80 on all later cards too.
    """
    card = torch.cuda.get_device_properties(index)
    capability = 10 * card.major + card.minor
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))]
    runs = any(number <= capability and (kind == "compute" or number // 10 == card.major) for kind, number in built)
    if built and not runs:
        build = "the newest build" if capability > built[-1][1] else BUILD_FOR_OLD_CARDS
        raise InputError(f"this PyTorch has no kernels for the {card.name}; install {build} from pytorch.org")


@contextlib.contextmanager
def select_device(device: torch.device) -> Iterator[None]:
    """Make this card the current one inside the block."""
    is_card = device.type in ("cuda", "xpu")
    with torch.get_device_module(device).device(device) if is_card else contextlib.nullcontext():
        yield


def best_cuda_precision(device: torch.device) -> tuple[Precision, str]:
    """Return the best precision for a card, and the reason.

    torch.cuda.is_bf16_supported() is no guide, because it is also true of cards that only emulate bf16.
    """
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


def choose_precision(name: Precision, device: torch.device, family: str = "2B") -> tuple[Precision, str]:
    """Return the precision that --precision means on this device, and the reason for it."""
    best, reason = best_precision(device)
    if name == "auto" and best == "fp16" and family == "XL":
        if device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0):
            return "bf16", "XL is reported to overflow fp16"
        raise InputError(
            "XL is reported to overflow fp16, and this device has no bf16; choose --precision fp32 or fp16"
        )
    if name == "auto":
        return best, reason
    if name == "bf16" and best != "bf16" and device.type == "cuda":
        warn(f"this card only emulates bf16, which is slow; try --precision {best}")
    return name, "as asked"


def cpu_has_native_bf16() -> bool:
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def emulates(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether this is a CPU without 16-bit matrix products, where they are at least three times slower."""
    is_native = dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_native_bf16())
    return device.type == "cpu" and not is_native


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # Only torch's own allocators for CUDA and XPU have an exception type for it.
    phrases = (
        r"out of memory|can(no|')t allocate memory|not enough memory|paging file is too small|alloc(ation)?_failed"
    )
    return isinstance(error, RuntimeError | OSError) and re.search(phrases, str(error), re.IGNORECASE) is not None


def release_freed_memory() -> None:
    """Give freed heap memory back to the system. glibc would keep a gigabyte or more after loading."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch's random generators inside the block, and put the caller's state back afterwards."""
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        if device.type in ("cuda", "xpu", "mps"):
            module = torch.get_device_module(device)
            undo.callback(module.set_rng_state, module.get_rng_state(device), device)
            module.manual_seed(seed)
        yield


# The processes that torchrun starts


class ProcessInfo(NamedTuple):
    """The place of this process among those that torchrun started. Only rank 0 prints and writes."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1


TRAINS_ALONE = ContextVar("trains_alone", default=False)


def process_info() -> ProcessInfo:
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if world_size == 1 or "RANK" not in os.environ or TRAINS_ALONE.get():
        return ProcessInfo(local_rank=local_rank)
    return ProcessInfo(int(os.environ["RANK"]), world_size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def join_processes(device: torch.device) -> None:
    """Join torchrun's process group, unless there is none or the caller has joined it."""
    if process_info().world_size == 1 or dist.is_initialized():
        return
    backend = "xccl" if device.type == "xpu" else "gloo"
    if device.type == "cuda" and dist.is_nccl_available():
        backend = "nccl"
    # The timeout is long because the others wait while the first process downloads or makes previews.
    dist.init_process_group(backend, timeout=datetime.timedelta(hours=2))
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def all_gather(items: list[Result]) -> list[Result]:
    """Return the items of all processes, in the order of their ranks."""
    if process_info().world_size == 1:
        return items
    lists: list[Any] = [None] * process_info().world_size
    dist.all_gather_object(lists, items)
    return [item for one_list in lists for item in one_list]


def on_rank_zero(action: Callable[[], Result]) -> Result:
    """Run an action on rank 0, and give every process its result or its InputError. They then need no shared disk."""
    if process_info().world_size == 1:
        return action()
    outcome: list[Any] = [None]
    if process_info().rank == 0:
        try:
            outcome[0] = action()
        except InputError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], InputError):
        raise outcome[0]
    return outcome[0]


def shard_for_rank(items: list[Any]) -> list[tuple[int, Any]]:
    """Return the items that fall to this process under torchrun, each with its index among all."""
    return list(enumerate(items))[process_info().rank :: process_info().world_size]


# Signals


@contextlib.contextmanager
def defer_interrupt() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends. A signal handler that the caller installed is left alone."""
    presses = []
    with contextlib.ExitStack() as undo:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # not a host's own
            undo.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGINT, lambda number, frame: presses.append(number))
        yield
    if presses:
        raise KeyboardInterrupt


class Signals:
    """The command's signal handler, which is also a listener.

    During training, the first signal asks for a stop. Before training there is nothing to save, so it ends the
    command.
    """

    def __init__(self) -> None:
        self.stop = threading.Event()
        self.is_training = False
        self.status = 128 + signal.SIGTERM
        self.asked_at = 0.0

    def __call__(self, event: object) -> None:
        self.is_training = True

    def handle(self, number: int, frame: object) -> None:
        if self.stop.is_set():
            # One request can arrive twice: from a closing terminal, or from a scheduler and then from torchrun.
            is_echo = process_info().world_size > 1 and time.monotonic() < self.asked_at + 2
            if not is_echo and signal.Signals(number).name != "SIGHUP":
                os._exit(128 + number)
            return
        self.status = 128 + number
        self.asked_at = time.monotonic()
        self.stop.set()
        # Under torchrun only the first process hears events, and no process may leave the others waiting.
        if process_info().world_size == 1 and not self.is_training:
            raise SystemExit(self.status)
        with contextlib.suppress(OSError):  # the signal may have interrupted a print(), which cannot be entered twice
            os.write(2, b"\nFinishing this step and saving. A second signal exits at once.\n")

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for number in signal.Signals:
                is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") and not is_under_nohup:
                    undo.callback(signal.signal, number, signal.signal(number, self.handle))
            yield

"""Files: reading text and tensors, writes that appear whole or not at all, and locks. All of it works on Windows."""

import contextlib
import hashlib
import io
import json
import math
import os
import pickle
import re
import shutil
import tempfile
import time
import uuid
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from .console import InputError

UNFINISHED = ".__writing__"
LOCK_FILE = ".lock"
MAX_TEXT_BYTES = 64 * 2**20  # a dataset list with the lyrics of 10,000 songs takes a third of it
LARGEST_HEADER_BYTES = 100_000_000
STORED_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def text_bytes(path: Path) -> bytes:
    """The content of a text file, of any kind."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for text; shorten or remove it")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path and its permissions") from error


def read_text(path: Path) -> str:
    """Any Unicode form, such as the UTF-16 that Notepad and PowerShell write, with any line ends."""
    content = text_bytes(path)
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from error


def read_json(path: Path, remedy: str = "mend it or get it again") -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); {remedy}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object, in curly brackets; {remedy}")
    return content


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_lfs_pointer(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(23) == b"version https://git-lfs"
    return False


def load_pickle(path: Path) -> Any:
    """Mapped rather than read, so that shapes can be judged before any value is in memory."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # damaged bytes can make an unpickler raise anything
        if is_lfs_pointer(path):
            raise InputError("it is a Git LFS pointer, not the file itself; run `git lfs pull`") from error
        needed_code = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and needed_code:
            raise InputError(f"its pickle needs code ({needed_code[1]}), which is never run; make it again") from error
        if isinstance(error, OSError) and not os.access(path, os.R_OK):
            raise InputError(f"it cannot be opened ({error.strerror}); check the file and its permissions") from error
        raise InputError("it is cut off, damaged or not a tensor file; copy or make it again") from error


class StoredTensor(NamedTuple):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    start: int  # in bytes from the start of the file
    end: int


class TensorFile:
    """A safetensors file, read by offset.

    The library maps the whole file, which Windows charges against its page file, and which locks the file there.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, str] = {}
        self.tensors: dict[str, StoredTensor] = {}
        try:
            self.read_header()
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            if is_lfs_pointer(path):
                raise InputError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`") from error
            raise InputError(f"{path} is not a whole safetensors file ({error}); get it again") from error

    def read_header(self) -> None:
        file_bytes = self.path.stat().st_size
        with self.path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes > min(file_bytes, LARGEST_HEADER_BYTES):
                raise ValueError("it has no header")
            header = json.loads(file.read(header_bytes))
        self.metadata = dict(header.pop("__metadata__", None) or {})
        for name, entry in sorted(header.items()):
            start, end = (8 + header_bytes + offset for offset in entry["data_offsets"])
            if not 8 + header_bytes <= start <= end <= file_bytes:
                raise ValueError(f"it ends before {name}")
            self.tensors[name] = StoredTensor(entry["dtype"], tuple(entry["shape"]), start, end)

    def read(self, name: str) -> Tensor:
        stored = self.tensors[name]
        dtype = STORED_DTYPES.get(stored.dtype)
        if dtype is None or math.prod(stored.shape) * dtype.itemsize != stored.end - stored.start:
            raise InputError(f"{self.path}: {name} cannot be read as {stored.dtype} {list(stored.shape)}; get it again")
        tensor = torch.empty(stored.shape, dtype=dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(stored.start)
            bytes_read = file.readinto(tensor.flatten().view(torch.uint8).numpy().data)
        if bytes_read != tensor.nbytes:
            raise InputError(f"{self.path} was cut short while it was being read; get it again")
        return tensor

    def read_all(self) -> dict[str, Tensor]:
        return {name: self.read(name) for name in self.tensors}


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    try:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from error
    # safetensors shuffles the metadata. With it sorted, equal adapters are equal files.
    with path.open("r+b") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        header["__metadata__"] = dict(sorted(metadata.items()))
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(header_bytes))
    # safetensors makes its files private. exFAT and network drives refuse to change that.
    with contextlib.suppress(OSError):
        path.chmod(path.parent.stat().st_mode & 0o666)


def write_text(path: Path, text: str) -> None:
    with whole(path) as draft:
        draft.write_bytes(text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    # On Windows a virus scanner or a viewer often holds a new file for a moment.
    for pause_seconds in (0.05, 0.2, 0.5, 1, 3):
        try:
            os.replace(source, target)
            return
        except PermissionError:
            time.sleep(pause_seconds)
    os.replace(source, target)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{UNFINISHED}")


@contextlib.contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Yields a draft's path, for a file or a folder, and gives it the real name once it is on the disk.

    A folder that exists may be a disk of its own, so there the draft is inside and its files move up, each whole.
    """
    draft = draft_of(path / "draft" if path.is_dir() else path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
        yield draft
        for written in filter(Path.is_file, [draft, *draft.rglob("*")]):
            flush_to_disk(written)
        if draft.is_dir() and path.is_dir():
            for written in sorted(draft.iterdir()):
                rename(written, path / written.name)
        else:
            rename(draft, path)
        # The name is on the disk once its folder is. Windows and some network drives cannot flush one.
        with contextlib.suppress(OSError):
            flush_to_disk(path.parent)
    finally:
        remove(draft)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes this process the folder's only writer."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}); choose another folder") from error
    try:
        lock = filelock.FileLock(folder / LOCK_FILE).acquire(timeout=0)
    except filelock.Timeout as error:
        # On a drive without the system's locks, the file itself is the lock, and it outlives a kill.
        remedy = f"stop it or choose another folder. If none is running, delete {folder / LOCK_FILE}"
        raise InputError(f"another run is using {folder}; {remedy}") from error
    except (OSError, NotImplementedError) as error:
        raise InputError(f"{folder} cannot be locked ({error}); choose one on a local disk") from error
    with lock:
        yield


def reader_prefix(folder: Path) -> str:
    place = os.fsencode(os.path.normcase(folder.resolve()))
    return f"acestep-lora-{hashlib.sha256(place).hexdigest()[:16]}-"


@contextlib.contextmanager
def being_read(folder: Path) -> Iterator[None]:
    """Any number of runs may read a folder. Each holds a lock outside it, because the folder may be read-only."""
    mark = Path(tempfile.gettempdir(), reader_prefix(folder) + uuid.uuid4().hex)
    try:
        with filelock.FileLock(mark):
            yield
    finally:
        with contextlib.suppress(OSError):
            mark.unlink()

"""Reading files as people save them, and writing files that appear whole or not at all, on Windows too."""

import codecs
import contextlib
import filecmp
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .messages import InputError

UNFINISHED = ".__writing__"


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that Notepad and PowerShell write, with any line ends."""
    try:
        raw = path.read_bytes()
        if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text = raw.decode("utf-16")
        elif b"\0" in raw[:2]:
            text = raw.decode("utf-16-be" if raw[0] == 0 else "utf-16-le")
        else:
            text = raw.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path and its permissions") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, remedy: str = "mend it or get it again") -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); {remedy}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object, in curly brackets; {remedy}")
    return content


def same_content(first: Path, second: Path) -> bool:
    return first.samefile(second) or filecmp.cmp(first, second, shallow=False)


def is_lfs_pointer(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(23) == b"version https://git-lfs"
    return False


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        file = safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        if is_lfs_pointer(path):
            raise InputError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`") from error
        raise InputError(f"{path} is not a whole safetensors file ({error}); get it again") from error
    with file:
        yield file


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    # The copies end the memory map, which on Windows would forbid replacing the file.
    with open_tensors(path) as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    try:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from error
    # safetensors shuffles the metadata. Sorted, equal adapters are equal files.
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(metadata.items()))
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(size))
    with contextlib.suppress(OSError):  # exFAT and network drives refuse it
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private


def write_text(path: Path, text: str) -> None:
    with whole(path) as draft:
        draft.write_bytes(text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def flush_to_disk(path: Path) -> None:
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def rename(source: Path, target: Path) -> None:
    # On Windows a virus scanner or a viewer often holds a new file for a moment.
    for pause_seconds in (0.05, 0.2, 0.5, 1, 3):
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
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
        for written in [draft, *draft.rglob("*")]:
            flush_to_disk(written)
        if draft.is_dir() and path.is_dir():
            for written in sorted(draft.iterdir()):
                rename(written, path / written.name)
        else:
            rename(draft, path)
        with contextlib.suppress(OSError):  # Windows and some network drives cannot flush a folder
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    finally:
        remove(draft)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system holds the lock for the process, so a killed one leaves nothing stale."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((folder / ".lock").open("ab"))
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(f"cannot write to {folder} ({error.strerror}); choose another folder") from error
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise InputError(f"another run is using {folder}; stop it or choose another folder") from error
        except OSError as error:
            raise InputError(f"{folder} cannot be locked ({error.strerror}); choose one on a local disk") from error
        yield

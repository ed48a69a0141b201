"""Runs read their songs again and again, so `prepare` leaves a tensor folder alone while one is using it."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

MARK = ".reading-"


@contextlib.contextmanager
def being_read(folder: Path) -> Iterator[None]:
    """Each run holds a lock of its own in the folder. One that cannot be written to needs none."""
    mark = folder / f"{MARK}{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as undo:
        undo.callback(forget, mark)
        with contextlib.suppress(OSError, NotImplementedError):
            undo.enter_context(filelock.FileLock(mark, timeout=0))
        yield


def forget(mark: Path) -> None:
    with contextlib.suppress(OSError):
        mark.unlink()


def is_being_read(folder: Path) -> bool:
    for mark in folder.glob(f"{MARK}*"):
        try:
            with contextlib.suppress(PermissionError), filelock.FileLock(mark, timeout=0):
                pass
        except filelock.Timeout:
            return True
        forget(mark)  # a killed run left it
    return False

"""Runs read their songs again and again, so `prepare` leaves a tensor folder alone while one is using it."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

MARK = ".reading-"


@contextlib.contextmanager
def being_read(folder: Path) -> Iterator[None]:
    """Each run holds a lock of its own in the folder. One that cannot be written to needs none."""
    remove_stale_marks(folder)
    mark = folder / f"{MARK}{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as undo:
        undo.callback(forget, mark)
        with contextlib.suppress(OSError, NotImplementedError):
            os.listdir(folder)  # the lock would make a folder that is missing
            undo.enter_context(filelock.FileLock(mark, timeout=0))
        yield


def forget(mark: Path) -> None:
    with contextlib.suppress(OSError):
        mark.unlink()


def remove_stale_marks(folder: Path) -> list[Path]:
    """Remove the marks that killed runs left, and return those of the runs that are alive."""
    alive = []
    for mark in folder.glob(f"{MARK}*"):
        try:
            with filelock.FileLock(mark, timeout=0):
                pass
        except filelock.Timeout:
            alive.append(mark)
        except (OSError, NotImplementedError):  # the folder cannot be written to
            continue
        else:
            forget(mark)
    return alive


def is_being_read(folder: Path) -> bool:
    return bool(remove_stale_marks(folder))

"""What the user is told: two kinds of error, lines that are safe on any console, and a run's progress."""

import contextlib
import difflib
import os
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple, TextIO

from tqdm import tqdm

# Captions and file names could otherwise move the cursor or recolour the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
LINE_BREAKS = re.compile(r"[\n\u2028\u2029]")


class InputError(ValueError):
    """Wrong usage or input, found before any training. The command exits with 2."""


class RunError(RuntimeError):
    """A run that started and could not go on. The command exits with 1."""


class Launch(NamedTuple):
    """This process among those that torchrun started. Only the first one speaks."""

    rank: int = 0
    processes: int = 1
    local_rank: int = 0
    local_processes: int = 1
    machines: int = 1
    address: str = ""
    port: str = ""


def launch() -> Launch:
    processes = int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if processes == 1 or "RANK" not in os.environ:
        return Launch(local_rank=local_rank)
    local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return Launch(
        rank=int(os.environ["RANK"]),
        processes=processes,
        local_rank=local_rank,
        local_processes=local_processes,
        machines=int(os.environ.get("GROUP_WORLD_SIZE", processes // local_processes)),
        address=os.environ.get("MASTER_ADDR", ""),
        port=os.environ.get("MASTER_PORT", ""),
    )


def escaped(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def inline(name: object) -> str:
    """A file's name may hold a line break, which would pass for a line of ours."""
    return LINE_BREAKS.sub(escaped, str(name))


def write_line(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    text = CONTROL_CHARACTERS.sub(escaped, text)
    # Ctrl-C also ends a `| tee`, and the broken pipe must not cost the save that follows.
    with contextlib.suppress(OSError):
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()


def say(text: str) -> None:
    if launch().rank == 0:
        write_line(text, sys.stdout)


def warn(text: str) -> None:
    if launch().rank == 0:
        write_line(f"warning: {text}", sys.stderr)


def progress_bar(items: Iterable | None, description: str, **options: object) -> tqdm:
    shown = launch().rank == 0 and sys.stderr.isatty()
    return tqdm(items, desc=description, disable=not shown, leave=False, dynamic_ncols=True, **options)  # type: ignore


def suggestion(word: str, choices: Iterable[str]) -> str:
    return f"the nearest valid one is {difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]}"


def listing(names: Iterable[str], limit: int = 6) -> str:
    names = [inline(name) for name in names]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def size_text(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.1f} MiB"

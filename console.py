"""What the user is told: two kinds of error, and lines that are safe on any console."""

import contextlib
import difflib
import os
import re
import sys
from collections.abc import Iterable
from typing import TextIO

from tqdm import tqdm

# Captions and file names could otherwise move the cursor or recolour the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class InputError(ValueError):
    """Wrong usage or input, found before any training. The command exits with 2."""


class RunError(RuntimeError):
    """A run that started and could not go on. The command exits with 1."""


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def write_line(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    text = CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
    # Ctrl-C also ends a `| tee`, and the broken pipe must not cost the save that follows.
    with contextlib.suppress(OSError):
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()


def say(text: str) -> None:
    if is_main_process():
        write_line(text, sys.stdout)


def warn(text: str) -> None:
    if is_main_process():
        write_line(f"warning: {text}", sys.stderr)


def progress_bar(items: Iterable | None, description: str, **options: object) -> tqdm:
    hidden = not (is_main_process() and sys.stderr.isatty())
    return tqdm(items, desc=description, disable=hidden, leave=False, dynamic_ncols=True, **options)  # type: ignore


def suggestion(word: str, choices: Iterable[str]) -> str:
    return f"the nearest valid one is {difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]}"


def listing(names: Iterable[str], limit: int = 6) -> str:
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def size_text(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.1f} MiB"

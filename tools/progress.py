"""Progress through songs: a bar on a terminal, and lines in a log."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ..runtime import IS_VERBOSE, inline, progress_bar, say

Item = TypeVar("Item")
QUIET_SECONDS = 30  # between two lines of a log, without --verbose


def with_progress(items: Sequence[Item], title: str, name_of: Callable[[Item], str]) -> Iterator[Item]:
    bar = progress_bar(items, title, unit="song")
    due = time.monotonic() + QUIET_SECONDS
    for number, item in enumerate(bar, 1):
        if bar.disable and IS_VERBOSE.get():
            say(f"{title} {number} of {len(items)}: {inline(name_of(item))}")
        elif bar.disable and time.monotonic() >= due:
            say(f"{title} {number} of {len(items)}")
            due = time.monotonic() + QUIET_SECONDS
        yield item

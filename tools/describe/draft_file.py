"""NAME.draft.txt, which `describe` extends and a person edits."""

import os
import re
from pathlib import Path

from ...runtime import inline, read_text
from ..songs.sidecars import DRAFT_SUFFIX

HEADER = """\
# This is a draft that `describe` estimated from the audio. Listen, and correct or delete what is wrong.
# The song's tags and its other files win over it. `describe` keeps your edits, and drafts each value only once.
# Drafted so far:
"""
DRAFTED_LINE = re.compile(r"^# Drafted so far:(.*)$", re.MULTILINE)
KEYED_LINE = re.compile(r"^[ \t]*(\w+)[ \t]*:", re.MULTILINE)
LYRICS_LINE = re.compile(r"^[ \t]*lyrics?[ \t]*:", re.MULTILINE | re.IGNORECASE)


def draft_path(song: Path) -> Path:
    """`prepare` reads a draft whose suffix is in capitals too, so no second one may appear beside it."""
    for name in os.listdir(song.parent):
        if name.startswith(song.stem) and name.removeprefix(song.stem).lower() == DRAFT_SUFFIX:
            return song.with_name(name)
    return song.with_name(song.stem + DRAFT_SUFFIX)


def read_draft(song: Path) -> str:
    path = draft_path(song)
    return read_text(path) if path.exists() else HEADER


def miss_note(model: str, key: str) -> str:
    """Saves that model from listening again, and leaves the key open for another one."""
    return f"# {inline(model)} found no {key}."


def open_keys(draft: str, keys: list[str], model: str | None) -> list[str]:
    """Those that may be added. One that was drafted and is gone was deleted by a person, and stays away."""
    drafted = DRAFTED_LINE.search(draft)
    if not drafted:
        return []
    taken = re.findall(r"\w+", drafted[1]) + KEYED_LINE.findall(draft.lower())
    missed = [key for key in keys if model and miss_note(model, key) in draft]
    return [key for key in keys if key not in taken + missed]


def with_miss_note(draft: str, model: str, key: str) -> str:
    return DRAFTED_LINE.sub(lambda line: f"{line[0]}\n{miss_note(model, key)}", draft, count=1)


def extended(draft: str, values: dict[str, str]) -> str:
    """Changes no line but the list of what was drafted. All after `lyrics:` is lyrics, so that key stays last."""
    draft = DRAFTED_LINE.sub(lambda line: " ".join([line[0].rstrip(), *values]), draft, count=1)
    if not draft.endswith("\n"):
        draft += "\n"
    lyrics_line = LYRICS_LINE.search(draft)
    place = lyrics_line.start() if lyrics_line else len(draft)
    lines = [f"lyrics:\n{value}\n" if key == "lyrics" else f"{key}: {value}\n" for key, value in values.items()]
    return draft[:place] + "".join(lines) + draft[place:]

"""NAME.draft.txt, which `describe` extends and a person edits. A digest of each drafted value tells the two apart."""

import hashlib
import os
import re
from pathlib import Path

from ...runtime import inline, read_text
from ...settings import without
from .fields import Fields, Notes, TextFile, field_of
from .forms import read_keyed

DRAFT_SUFFIX = ".draft.txt"
HEADER = """\
# This is a draft that `describe` estimated from the audio. Listen, and correct or delete what is wrong.
# A value that you change counts as your own. In the lyrics, [01:23.45] is the time at which a line starts.
# Drafted so far:
"""
DRAFTED_LINE = re.compile(r"^# Drafted so far:(.*)$", re.MULTILINE)
DRAFTED_KEY = re.compile(r"(\w+)(?:=(\w+))?")  # older drafts have no digests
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
    taken = [key for key, _ in DRAFTED_KEY.findall(drafted[1])] + KEYED_LINE.findall(draft.lower())
    missed = [key for key in keys if model and miss_note(model, key) in draft]
    return [key for key in keys if key not in taken + missed]


def with_miss_note(draft: str, model: str, key: str) -> str:
    return DRAFTED_LINE.sub(lambda line: f"{line[0]}\n{miss_note(model, key)}", draft, count=1)


def value_digest(text: str) -> str:
    """Return a digest that survives what an editor does to spaces and line ends."""
    return hashlib.sha256(" ".join(text.split()).encode()).hexdigest()[:6]


def extended(draft: str, key: str, value: str) -> str:
    """Return the draft with one more value. All after `lyrics:` is lyrics, so that key stays last."""
    entry = f"lyrics:\n{value}\n" if key == "lyrics" else f"{key}: {value}\n"
    as_read = "".join(read_keyed(entry, TextFile("", Notes())).values())
    draft = DRAFTED_LINE.sub(lambda line: f"{line[0].rstrip()} {key}={value_digest(as_read)}", draft, count=1)
    if not draft.endswith("\n"):
        draft += "\n"
    lyrics_line = LYRICS_LINE.search(draft)
    place = lyrics_line.start() if lyrics_line else len(draft)
    return draft[:place] + entry + draft[place:]


def guesses_and_edits(draft: str, file: TextFile) -> tuple[Fields, Fields]:
    """Return the values that are as `describe` wrote them, and those that a person has changed or added."""
    drafted = DRAFTED_LINE.search(draft)
    digests = {field_of(key): digest for key, digest in DRAFTED_KEY.findall(drafted[1] if drafted else "")}
    fields = read_keyed(draft, file)
    guesses = {name: text for name, text in fields.items() if digests.get(name) in ("", value_digest(text))}
    return guesses, without(fields, guesses)

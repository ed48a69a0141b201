"""The --audio-dir line that a run records, and the lines that go on from a run."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TypedDict, cast

from ..checkpoint import FORMAT_VERSION
from ..run_folder import LINE_FILE
from ..runtime import InputError, read_json, short_path
from ..settings import CONFIG_FILE, INPUT_PATHS, Settings, TrainConfig, flag

SWITCHES = ("--overwrite", "--allow-changed-songs", "--stop-when-learned")  # of the flags edited here, without a value

PATH_FLAGS = (
    *map(flag, INPUT_PATHS), "--audio-dir", "--config", "--dataset-json", "--model", "--whisper-model",
    "--caption-model",
)  # fmt: skip


class LineRecord(TypedDict):
    """The content of line.json. docs/formats.md explains each key."""

    format_version: int
    words: list[str]
    working_dir: str
    output_dir: str
    describes: bool
    settings: Settings
    songs: dict[str, Settings]


# A line tells the run's listeners of itself through this, since the trainer between them knows nothing of audio.
CURRENT_LINE: ContextVar[LineRecord | None] = ContextVar("current_line", default=None)


@contextlib.contextmanager
def running(line: LineRecord) -> Iterator[None]:
    token = CURRENT_LINE.set(line)
    try:
        yield
    finally:
        CURRENT_LINE.reset(token)


def read_line(run: Path) -> LineRecord | None:
    """Return the line that last trained in this folder, or None if no --audio-dir line has recorded itself there."""
    path = run / LINE_FILE
    if not path.exists():
        return None
    record = read_json(path, "delete it")
    if record.get("format_version") != FORMAT_VERSION or not record.keys() >= LineRecord.__required_keys__:
        raise InputError(f"{path} is damaged, or of a newer acestep-lora; delete it")
    return cast(LineRecord, record)


def without_flags(words: list[str], *flags: str) -> list[str]:
    """Return a line without these flags and their values."""
    kept = []
    rest = iter(words)
    for word in rest:
        if word in flags and word not in SWITCHES:
            next(rest, None)
        elif word.partition("=")[0] not in flags:
            kept.append(word)
    return kept


def has_flag(words: list[str], name: str) -> bool:
    return without_flags(words, name) != words


def with_flag(words: list[str], name: str, value: object) -> list[str]:
    return [*without_flags(words, name), name, str(value)]


def in_new_folder(words: list[str], folder: Path) -> list[str]:
    """Return the line that starts a new run in this folder."""
    words = without_flags(words, "--resume-from", "--overwrite", "--allow-changed-songs")
    return with_flag(words, "--output-dir", short_path(folder))


def free_folders(run: Path) -> Iterator[Path]:
    """Yield the unused folders beside a run: my_style_2, my_style_3, and so on."""
    run = Path(os.path.abspath(run))
    stem = re.sub(r"_\d\d?$", "", run.name)
    folders = (run.parent / f"{stem}_{number}" for number in itertools.count(2))
    return (folder for folder in folders if not os.path.lexists(folder))


def line_that_goes_on(run: Path) -> list[str]:
    """Return the line that goes on with a run from here: the user's own if that is known, else one with --config."""
    with contextlib.suppress(InputError):
        if line := read_line(run):
            return as_typed_here(line, Path(os.path.abspath(run)))
    return ["--config", short_path(run / CONFIG_FILE), "--resume-from", "latest"]


def as_typed_here(line: LineRecord, run: Path) -> list[str]:
    """Return a recorded line with each path mended that no longer means the same from the current folder."""
    words = []
    previous = ""
    for word in line["words"]:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            words.append(name + equals + value_here(name, value, line, run))
        else:
            words.append(value_here(previous, word, line, run))
        previous = word
    # These two have defaults that depend on the current folder.
    if not has_flag(words, "--output-dir") and not leads_to(TrainConfig.output_dir, run):
        words += ["--output-dir", short_path(run)]
    install = present_place("checkpoints", line, run)
    if not has_flag(words, "--checkpoint-dir") and install.is_dir() and not Path("checkpoints").is_dir():
        words += ["--checkpoint-dir", short_path(install)]
    return words


def value_here(name: str, typed: str, line: LineRecord, run: Path) -> str:
    """Return a flag's value as it must be typed in the current folder."""
    if not typed or name not in ("--output-dir", *PATH_FLAGS):
        return typed
    place = run if name == "--output-dir" else present_place(typed, line, run)
    return short_path(place) if place.exists() and not leads_to(typed, place) else typed


def present_place(typed: str, line: LineRecord, run: Path) -> Path:
    """Return where a path of the line is now. What has moved along with the run wins over the old place."""
    old = Path(os.path.normpath(Path(line["working_dir"], os.path.expanduser(typed))))
    with contextlib.suppress(ValueError):  # on Windows it may be on another drive
        moved = Path(os.path.normpath(run / os.path.relpath(old, line["output_dir"])))
        if moved.exists():
            return moved
    return old


def leads_to(typed: str, place: Path) -> bool:
    return os.path.realpath(os.path.expanduser(typed)) == os.path.realpath(place)

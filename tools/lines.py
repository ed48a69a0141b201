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
from ..settings import CONFIG_FILE, Settings, TrainConfig

SWITCHES = ("--overwrite", "--allow-changed-songs", "--stop-when-learned")  # of the flags edited here, without a value

PATH_FLAGS = (
    "--audio-dir", "--tensor-dir", "--checkpoint-dir", "--preserve-dir", "--init-from", "--config", "--dataset-json",
    "--sample-prompts", "--model", "--whisper-model", "--caption-model",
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


def with_flag(words: list[str], flag: str, value: object) -> list[str]:
    return [*without_flags(words, flag), flag, str(value)]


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

    def present_place(typed: str) -> Path:
        """Return where a path of that line is now. What has moved along with the run wins over the old place."""
        old = Path(os.path.normpath(Path(line["working_dir"], os.path.expanduser(typed))))
        with contextlib.suppress(ValueError):  # on Windows it may be on another drive
            moved = Path(os.path.normpath(run / os.path.relpath(old, line["output_dir"])))
            if moved.exists():
                return moved
        return old

    def mended(typed: str, place: Path) -> str:
        return typed if os.path.realpath(os.path.expanduser(typed)) == os.path.realpath(place) else short_path(place)

    words: list[str] = []
    for word in line["words"]:
        flag, equals, value = word.partition("=") if word.startswith("--") else ("".join(words[-1:]), "", word)
        if value and flag == "--output-dir":
            value = mended(value, run)
        elif value and flag in PATH_FLAGS and present_place(value).exists():
            value = mended(value, present_place(value))
        words.append(f"{flag}{equals}{value}" if word.startswith("--") else value)
    # These two have defaults that depend on the current folder.
    default_output = TrainConfig.output_dir
    if without_flags(words, "--output-dir") == words and mended(default_output, run) != default_output:
        words += ["--output-dir", short_path(run)]
    install = present_place("checkpoints")
    if without_flags(words, "--checkpoint-dir") == words and install.is_dir() and not Path("checkpoints").is_dir():
        words += ["--checkpoint-dir", short_path(install)]
    return words

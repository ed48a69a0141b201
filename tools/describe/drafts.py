"""Drafts the caption, tempo, key and lyrics that songs lack, in NAME.draft.txt beside each song, for `prepare`."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub.utils import HFValidationError, validate_repo_id

from ...checkpoint import write_text
from ...decoder import install_folder
from ...runtime import (
    InputError,
    RunError,
    choose_device,
    inline,
    is_out_of_memory,
    listing,
    progress_bar,
    require_extra,
    say,
    user_path,
    warn,
)
from ..arguments import add_device_flag, add_encoding_flag, add_model_flags, command_parser
from ..encoders.conditioning import release
from ..encoders.parts import require_audio_extra
from ..songs.record import Entry
from ..songs.sidecars import read_song_folder
from .captions import DEFAULT_SIZE, PLANNERS, planner_name
from .draft_file import draft_path, extended, open_keys, read_draft, with_miss_note
from .stages import DEFAULT_MODEL, DEFAULT_WHISPER, NO_WORDS, Listen, Stage, stages_for, wants_captions

# The keys of a draft, each with its name in a song's record.
FIELD_OF = {"caption": "caption", "bpm": "bpm", "key": "keyscale", "language": "language", "lyrics": "lyrics"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Those that `describe` does not share with `prepare`."""
    add = parser.add_argument
    add("--captions", action="store_true", help="also draft a caption, with the official app's planner")
    sizes = ", ".join(PLANNERS)
    add("--caption-model", help=f"its size ({sizes}) or folder; implies --captions (default: {DEFAULT_SIZE})")
    add("--lyrics", action="store_true", help="also draft the words and their language, with Whisper")
    add("--whisper-model", help=f"a name on the Hub or a folder; implies --lyrics (default: {DEFAULT_WHISPER})")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = command_parser("describe", __doc__)
    parser.add_argument("folder", metavar="AUDIO_DIR", type=user_path, help="the songs")
    add_flags(parser)
    add_model_flags(parser, DEFAULT_MODEL)
    parser.add_argument("--dataset-json", type=user_path, help="the official app's dataset; its values count as given")
    add_encoding_flag(parser)
    add_device_flag(parser)
    return parser.parse_args(arguments)


def check_whisper_model(name: str) -> None:
    folder = Path(os.path.expanduser(name))
    if (folder / "config.json").is_file():
        return
    with contextlib.suppress(HFValidationError):
        if not folder.is_dir():
            validate_repo_id(name)
            return
    raise InputError(
        f"--whisper-model {inline(name)} cannot be loaded; name a Whisper model on the Hub, or a folder with its "
        "config.json"
    )


def check(options: argparse.Namespace) -> None:
    """The extras and the flags, as far as they can be judged without a download."""
    require_extra("describe", ["av", "transformers"], "`describe`")
    if not options.folder.is_dir():
        raise InputError(f"{options.folder} is not a folder; name the folder that holds the songs")
    if wants_captions(options):
        require_audio_extra("describe --captions")
        install_folder(options.checkpoint_dir)
        planner_name(options.caption_model or DEFAULT_SIZE)
    if options.whisper_model:
        check_whisper_model(options.whisper_model)


@dataclass
class Song:
    entry: Entry
    place: str  # such as 3/20
    keys: list[str]  # those to draft
    has_failed: bool = False

    def keys_in(self, stage: Stage) -> list[str]:
        return [key for key in stage.keys if key in self.keys]

    def tell(self, outcome: str) -> None:
        say(f"{self.place} {inline(self.entry.name)}: {outcome}")


@contextlib.contextmanager
def left_out_if_bad(song: Song) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        warn(f"{inline(song.entry.name)}: {error}")
        song.has_failed = True


def lacks(entry: Entry, key: str) -> bool:
    is_instrumental = not entry.has_lyrics and (entry.is_marked_instrumental or "lyrics" in entry.fields)
    if is_instrumental and key in ("language", "lyrics"):
        return False
    return not entry.fields.get(FIELD_OF[key])


def plan(song: Song, stages: list[Stage]) -> None:
    """Chooses the song's keys, and says why if there are none."""
    if song.entry.problem:
        raise InputError(song.entry.problem)
    lacking = [key for stage in stages for key in stage.keys if lacks(song.entry, key)]
    if not lacking:
        song.tell("lacks nothing")
        return
    draft = read_draft(song.entry.path)
    song.keys = [key for stage in stages for key in open_keys(draft, stage.keys, stage.model) if key in lacking]
    if not song.keys:
        song.tell(f"its draft stays as it is; delete that file to draft {', '.join(lacking)} again")


def summary(key: str, value: object) -> str:
    if not value:
        return "the planner's answer has no caption" if key == "caption" else f"no clear {key}"
    if key != "lyrics":
        return f"{key} {value}"
    return "no words, so an instrumental" if value == NO_WORDS else f"lyrics of {len(str(value).splitlines())} lines"


def describe_song(song: Song, stage: Stage, listen: Listen) -> None:
    found = listen(song.entry, song.keys_in(stage))
    # Listening takes a while, in which a person may have edited the draft.
    before = read_draft(song.entry.path)
    keys = open_keys(before, song.keys_in(stage), stage.model)
    draft = before
    for key in keys:
        if found[key]:
            draft = extended(draft, {key: str(found[key])})
        elif stage.model:
            draft = with_miss_note(draft, stage.model, key)
    if draft != before:
        write_text(draft_path(song.entry.path), draft)
    song.tell(", ".join(summary(key, found[key]) for key in keys) or "its draft stays as it is")


def run_stage(stage: Stage, songs: list[Song], device: torch.device) -> None:
    waiting = [song for song in songs if not song.has_failed and song.keys_in(stage)]
    if not waiting:
        return
    say(f"{stage.title}: listening to {len(waiting)} of {len(songs)} songs")
    try:
        listen = stage.load(device)
        for song in progress_bar(waiting, stage.title, unit="song"):
            with left_out_if_bad(song):
                describe_song(song, stage, listen)
    except (RuntimeError, MemoryError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"out of memory; {stage.less_memory}. The drafts so far are kept") from error


def run(options: argparse.Namespace) -> list[str]:
    """Takes options that `check` has passed. Returns the songs that could not be read, each named in a warning."""
    device = choose_device(options.device)
    entries = read_song_folder(options.folder, options.dataset_json, options.encoding)
    if not entries:
        raise InputError(f"{options.folder} holds no songs; name the folder of the audio files")
    stages = stages_for(options)
    songs = [Song(entry, f"{number}/{len(entries)}", keys=[]) for number, entry in enumerate(entries, 1)]
    for song in songs:
        with left_out_if_bad(song):
            plan(song, stages)
    for stage in stages:
        run_stage(stage, songs, device)
        release(device)
    if any(draft_path(entry.path).exists() for entry in entries if not entry.problem):
        say("These are drafts, which `prepare` reads. Check NAME.draft.txt beside each song.")
    return [song.entry.name for song in songs if song.has_failed]


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    check(options)
    if failed := run(options):
        raise InputError(f"{listing(failed)} could not be described, for the reasons above")
    return 0

"""Drafts the tempo, key and lyrics that songs lack, in NAME.draft.txt beside each song. `prepare` reads these files."""

import argparse
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ...checkpoint import write_text
from ...settings import (
    InputError,
    RunError,
    choose_device,
    inline,
    is_out_of_memory,
    listing,
    read_text,
    require_extra,
    say,
    warn,
)
from ..arguments import add_device_flag, add_encoding_flag, command_parser, user_path
from ..songs.audio import SAMPLE_RATE, read_audio
from ..songs.languages import CODE_OF
from ..songs.record import Entry, meaning
from ..songs.sidecars import DRAFT_SUFFIX, read_song_folder

if TYPE_CHECKING:
    from .lyrics import Whisper

DEFAULT_WHISPER = "openai/whisper-large-v3-turbo"
# The keys of a draft in their order, each with its name in a song's record.
FIELD_OF = {"bpm": "bpm", "key": "keyscale", "language": "language", "lyrics": "lyrics"}
HEADER = """\
# This is a draft that `describe` estimated from the audio. Listen, and correct or delete what is wrong.
# The song's tags and its other files win over it. `describe` keeps your edits, and drafts each value only once.
# Drafted so far:
"""
DRAFTED_LINE = re.compile(r"^# Drafted so far:(.*)$", re.MULTILINE)
KEYED_LINE = re.compile(r"^[ \t]*(\w+)[ \t]*:", re.MULTILINE)
LYRICS_LINE = re.compile(r"^[ \t]*lyrics?[ \t]*:", re.MULTILINE | re.IGNORECASE)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = command_parser("describe", __doc__)
    add = parser.add_argument
    add("folder", metavar="AUDIO_DIR", type=user_path, help="the songs")
    add("--lyrics", action="store_true", help="also draft the words and their language, with Whisper")
    add("--whisper-model", help=f"a name on the Hub or a folder; implies --lyrics (default: {DEFAULT_WHISPER})")
    add("--dataset-json", type=user_path, help="the official app's dataset file; its values count as given")
    add_encoding_flag(parser)
    add_device_flag(parser)
    return parser.parse_args(arguments)


def draft_path(song: Path) -> Path:
    """`prepare` reads a draft whose suffix is in capitals too, so no second one may appear beside it."""
    for name in os.listdir(song.parent):
        if name.startswith(song.stem) and name.removeprefix(song.stem).lower() == DRAFT_SUFFIX:
            return song.with_name(name)
    return song.with_name(song.stem + DRAFT_SUFFIX)


def read_draft(song: Path) -> str:
    return read_text(draft_path(song)) if draft_path(song).exists() else HEADER


def open_keys(draft: str) -> list[str]:
    """The keys that may be added. One that was drafted and is gone was deleted by a person, and stays away."""
    drafted = DRAFTED_LINE.search(draft)
    if not drafted:
        return []
    taken = re.findall(r"\w+", drafted[1]) + KEYED_LINE.findall(draft.lower())
    return [key for key in FIELD_OF if key not in taken]


def extended(draft: str, values: dict[str, str]) -> str:
    """Changes no line but the list of what was drafted. All after `lyrics:` is lyrics, so that key stays last."""
    draft = DRAFTED_LINE.sub(lambda line: " ".join([line[0].rstrip(), *values]), draft, count=1)
    if not draft.endswith("\n"):
        draft += "\n"
    lyrics_line = LYRICS_LINE.search(draft)
    place = lyrics_line.start() if lyrics_line else len(draft)
    lines = [f"lyrics:\n{value}\n" if key == "lyrics" else f"{key}: {value}\n" for key, value in values.items()]
    return draft[:place] + "".join(lines) + draft[place:]


def is_instrumental(entry: Entry) -> bool:
    return not entry.has_lyrics and (entry.is_marked_instrumental or "lyrics" in entry.fields)


def lacking_keys(entry: Entry, with_lyrics: bool) -> list[str]:
    wanted = list(FIELD_OF) if with_lyrics and not is_instrumental(entry) else ["bpm", "key"]
    return [key for key in wanted if not entry.fields.get(FIELD_OF[key])]


def estimate(entry: Entry, keys: list[str], whisper: "Whisper | None") -> dict[str, str]:
    """The values of those keys that are clear."""
    from .music import key_of, mono, tempo_of

    audio = mono(read_audio(entry.path).numpy(), SAMPLE_RATE)
    found: dict[str, object] = {}
    if "bpm" in keys:
        found["bpm"] = tempo_of(audio)
    if "key" in keys:
        found["key"] = key_of(audio)
    if whisper and ("language" in keys or "lyrics" in keys):
        given_language = meaning("language", entry.fields.get("language", ""))
        heard = whisper.hear(audio, given_language)
        found["language"] = CODE_OF.get(heard.language)  # Whisper knows more languages than the model
        found["lyrics"] = "\n".join(heard.lines)
    return {key: str(found[key]) for key in keys if found.get(key)}


def summary(key: str, values: dict[str, str]) -> str:
    if key not in values:
        return f"no clear {key}"
    return f"lyrics of {len(values[key].splitlines())} lines" if key == "lyrics" else f"{key} {values[key]}"


def describe_song(entry: Entry, lacking: list[str], whisper: "Whisper | None") -> str:
    """Writes or extends the song's draft, and returns what to tell of it."""
    if entry.problem:
        raise InputError(entry.problem)
    if not lacking:
        return "lacks nothing"
    keys = [key for key in lacking if key in open_keys(read_draft(entry.path))]
    if not keys:
        return f"its draft stays as it is; delete that file to draft {', '.join(lacking)} again"
    values = estimate(entry, keys, whisper)
    # Listening takes a while, in which a person may have edited the draft.
    draft = read_draft(entry.path)
    values = {key: value for key, value in values.items() if key in open_keys(draft)}
    if values:
        write_text(draft_path(entry.path), extended(draft, values))
    return ", ".join(summary(key, values) for key in keys)


def describe_folder(options: argparse.Namespace) -> None:
    with_lyrics = options.lyrics or options.whisper_model is not None
    require_extra("describe", ["av", "librosa", *(["transformers"] if with_lyrics else [])], "`describe`")
    if not options.folder.is_dir():
        raise InputError(f"{options.folder} is not a folder; name the folder that holds the songs")
    entries = read_song_folder(options.folder, options.dataset_json, options.encoding)
    if not entries:
        raise InputError(f"{options.folder} holds no songs; name the folder of the audio files")

    whisper = None
    if any({"language", "lyrics"} & set(lacking_keys(entry, with_lyrics)) for entry in entries):
        from .lyrics import Whisper

        whisper = Whisper(options.whisper_model or DEFAULT_WHISPER, choose_device(options.device))
    failed = []
    for number, entry in enumerate(entries, 1):
        try:
            outcome = describe_song(entry, lacking_keys(entry, with_lyrics), whisper)
        except InputError as error:
            warn(f"{inline(entry.name)}: {error}")
            failed.append(entry.name)
        else:
            say(f"{number}/{len(entries)} {inline(entry.name)}: {outcome}")
    if any(draft_path(entry.path).exists() for entry in entries if not entry.problem):
        say("These are drafts. Check NAME.draft.txt beside each song, and then run `prepare`.")
    if failed:
        raise InputError(f"{listing(failed)} could not be described, for the reasons above")


def main(arguments: list[str]) -> int:
    try:
        describe_folder(parse(arguments))
    except (RuntimeError, MemoryError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            "out of memory; close other programs, or add --device cpu or --whisper-model openai/whisper-small. "
            "The drafts so far are kept"
        ) from error
    return 0

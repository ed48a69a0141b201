"""Turns a folder of songs into training tensors. Given a tensor folder, rebuilds its conditioning in a new one."""

import argparse
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ...data import MAX_FRAMES
from ...decoder import FRAMES_PER_SECOND, local_model_path
from ...runtime import IS_VERBOSE, InputError, RunError, inline, listing, require_extra, say, user_path, warn
from ...settings import flag, without
from ..arguments import Flags, add_device_flag, add_encoding_flag, add_model_flags, command_line, command_parser, number
from ..encoders.conditioning import CAPTION_TOKENS, LYRIC_TOKENS
from ..encoders.parts import require_audio_extra
from ..song_text import TAG_POSITIONS
from .encoding import still_good
from .fields import folded
from .folder import files_in
from .overview import as_learned, cuts_table, flags, in_brief, in_full, table
from .planning import Plan, Request, plan_songs
from .song import Song, SongFlags, usable
from .tensor_folder import refuse_if_in_use
from .typed_text import NotUnicodeError
from .writing import Machine, add_hints_in_place, as_flags, write_plan

LONGEST_SECONDS = MAX_FRAMES // FRAMES_PER_SECOND


class SongsLeftOut(RunError):
    """The other songs are ready."""


def typed_text(text: str) -> str:
    if any("\ud800" <= letter <= "\udfff" for letter in text):  # how Python passes on bytes that it cannot decode
        raise argparse.ArgumentTypeError("it is not UTF-8 text; set the terminal to UTF-8, or write it in a file")
    return text.strip()


def seconds_or_off(text: str) -> float:
    return number(float)(text) and number(float, least=1, most=24 * 3600)(text)


def add_text_flags(parser: Flags) -> None:
    """Add the flags that decide what text a song has or lacks, which `describe` has too."""
    add = parser.add_argument
    add("--caption", type=typed_text, metavar="TEXT", help="the caption of the songs that have none of their own")
    add("--instrumental", action="store_true", default=None, help="nothing is sung in the songs that have no lyrics")
    add(
        "--dataset-json",
        type=lambda text: text and str(user_path(text)),
        metavar="FILE",
        help="a list of the songs that count",
    )
    add_encoding_flag(parser)


def add_flags(parser: Flags) -> None:
    """Add all flags but those that training has too: --tensor-dir, --model, --checkpoint-dir and --device."""
    add = parser.add_argument
    add("--dry-run", action="store_true", help="only show what would be learned; loads no model and writes nothing")
    add("--show", metavar="NAME", help="only print this song's caption and lyrics, as the model will get them")
    add("--add", action="store_true", help="accept songs with another trigger word than those in the tensor folder")
    add_text_flags(parser)
    trigger = parser.add_mutually_exclusive_group().add_argument
    trigger("--trigger", type=typed_text, metavar="WORD", help="a word that is added to every caption")
    trigger("--no-trigger", dest="trigger", action="store_const", const="", help="drop the remembered trigger word")
    add("--tag-position", choices=TAG_POSITIONS, help="where the trigger word goes (default: prepend)")
    percentage = number(float, least=0, most=100)
    add("--genre-ratio", type=percentage, metavar="PERCENT", help="of the songs, whose genre becomes their caption")
    add("--max-duration", type=seconds_or_off, metavar="SECONDS", help="keep only the start of each song; 0 is off")
    add("--split", type=seconds_or_off, metavar="SECONDS", help="cut longer recordings into pieces; 0 is off")
    hints = "what training needs for the apps' planner and for covers (default: on, for a new folder)"
    add("--hints", action=argparse.BooleanOptionalAction, help=hints)
    add("--normalize", choices=["none", "peak", "loudness"], help="to -1 dBFS, or to -14 LUFS (default: none)")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = command_parser("prepare", __doc__)
    parser.add_argument("source", metavar="AUDIO_DIR", type=user_path, help="the songs, or tensors to repair")
    parser.add_argument("--tensor-dir", type=user_path, help="the folder to write; it remembers the settings")
    add_model_flags(parser, "the one that the folder remembers, else turbo")
    parser.set_defaults(model=None)
    add_device_flag(parser)
    add_flags(parser)
    return parser.parse_args(arguments)


def request_of(folder: Path, tensor_dir: Path | None, flags: Mapping[str, Any]) -> Request:
    """Return what these flags ask of the songs. Raise if one is wrong, as far as that shows without reading a song."""
    given = {name: flags[name] for name in vars(SongFlags()) if flags.get(name) is not None}
    if "model" in given and (path := local_model_path(given["model"])):
        given["model"] = os.path.abspath(path)  # a later command may start in another folder
    if not folder.is_dir():
        raise InputError(f"{inline(folder)} is not a folder; name the folder that holds the songs")
    if given.get("split", 0) > LONGEST_SECONDS:
        raise InputError(f"--split cannot be {given['split']:g}; it must be at most {LONGEST_SECONDS}")
    if given.get("dataset_json") and not os.path.isfile(given["dataset_json"]):
        raise InputError(f"--dataset-json {inline(given['dataset_json'])} is not a file; check the path")
    return Request(Path(os.path.abspath(folder)), tensor_dir, given)


def check_can_write(tensor_dir: Path) -> None:
    place = next(path for path in (tensor_dir, *tensor_dir.parents) if os.path.lexists(path))
    if not place.is_dir():
        raise InputError(f"{inline(place)} is not a folder; give another --tensor-dir")
    refuse_if_in_use(tensor_dir)


def tell_of_remembered_flags(plan: Plan) -> None:
    """Say which remembered flags hold, and which of them the new songs do not get."""
    counts: Counter[str] = Counter()
    for known in plan.known_as.values():
        flags = without(vars(known.flags), [*plan.request.given, "folder_trigger", "folder_tag_position"])
        counts[as_flags({name: value for name, value in flags.items() if value != getattr(SongFlags, name)})] += 1
    for text, count in counts.items():
        if text:
            say(inline(f"Keeping the flags that {count} of the songs were prepared with: {text}"))
    new = [song.name for song in usable(plan.recordings) if song not in plan.known_as]
    for name in ("caption", "split", "max_duration", "normalize"):
        is_usual = any(getattr(known.flags, name) != getattr(SongFlags, name) for known in plan.known_as.values())
        if new and is_usual and name not in plan.request.given:
            warn(f"{listing(new)}: a new song does not get the others' {flag(name)}; give it again if it should")


def refuse_guesses(plan: Plan, songs: list[Song], line: list[str], accepts_other_triggers: bool) -> None:
    """Raise where going on could teach the wrong text. line: the words that the user typed."""
    if garbled := [f"{song.name}: {song.problem}" for song in songs if isinstance(song.problem, NotUnicodeError)]:
        raise InputError("\n  ".join(["some text cannot be read without --encoding:", *map(inline, garbled[:20])]))
    if unknown := [song.name for song in usable(songs) if song.description.lacks_lyrics]:
        raise InputError(missing_lyrics_advice(unknown, plan, line))
    tensors = plan.tensors
    words = {tensors.trigger_of(name) for name in plan.staying} - {""}
    accepted = {"", *map(tensors.trigger_of, tensors.listed)}
    new_words = {song.description.text.custom_tag for song in usable(songs)} - accepted
    if words and new_words and not accepts_other_triggers:
        raise InputError(
            f"{inline(tensors.path)} holds songs with the trigger word {listing(sorted(words))}, and these have "
            f"{listing(sorted(new_words))}; give another --tensor-dir, or --add to learn both in one adapter"
        )


def missing_lyrics_advice(names: list[str], plan: Plan, line: list[str]) -> str:
    lines = [
        f"no lyrics were found for {listing(names, 50)}.",
        "If they are sung, write the words in NAME.lyrics.txt beside each.",
    ]
    if line[0] == "prepare":
        lines += ["To have them drafted, run:", command_line(["describe", str(plan.request.folder), "--lyrics"])]
    elif "--describe" not in line:
        lines += ["To have them drafted, run:", command_line([*line, "--describe"])]
    return "\n".join([*lines, "If nothing is sung in them, run:", command_line([*line, "--instrumental"])])


def songs_named(songs: list[Song], name: str) -> list[Song]:
    """Return the songs or pieces that --show means: by their path in the folder or their file's name, in any case."""
    wanted = folded(name.replace("\\", "/"))
    recording, _, number = wanted.rpartition("#")
    for form in (str, lambda path: path.name, lambda path: path.stem, lambda path: str(path.with_suffix(""))):
        found = []
        for song in songs:
            whole, _, its_number = song.name.rpartition("#") if song.piece else (song.name, "", "")
            its_name = folded(form(PurePosixPath(whole)))
            if its_name == wanted or (its_number and (its_name, its_number) == (recording, number)):
                found.append(song)
        if found:
            return found
    raise InputError(f"--show: there is no song {name!r}; name one of {listing(song.name for song in songs)}")


def show_songs(songs: list[Song], in_detail: bool = False) -> None:
    learned = [as_learned(song) for song in usable(songs)]
    if IS_VERBOSE.get():
        lines = [line for song in learned for line in in_full(song)] if in_detail else table(learned)
        cuts = cuts_table(usable(songs))
        say("\n".join(["", *cuts, *[""] * bool(cuts), *lines, ""]))
    else:
        say("\n".join(in_brief(learned)))
    for warning in flags([as_learned(song) for song in usable(songs) if not song.description.lacks_lyrics]):
        warn(warning)


def raise_if_left_out(songs: list[Song]) -> None:
    if failed := [inline(f"{song.name}: {song.problem}") for song in songs if song.problem]:
        raise SongsLeftOut("\n  ".join([f"{len(failed)} of {len(songs)} songs were left out:", *failed]))


def preview(plan: Plan, show: str | None, line: list[str], accepts_other_triggers: bool) -> None:
    """Print what would be learned, for --dry-run or --show."""
    songs = plan.songs if show is None else songs_named(plan.songs, show)
    tell_of_remembered_flags(plan)
    plan.notes.tell()
    show_songs(songs, in_detail=show is not None)
    refuse_guesses(plan, songs, line, accepts_other_triggers)
    if show is None:
        say(f"{len(usable(songs))} songs would be prepared; no tensor was written")
    else:
        say(f"No tensor was written. Past {CAPTION_TOKENS} and {LYRIC_TOKENS:,} tokens these are cut, with a warning")
    raise_if_left_out(songs)


def prepare(request: Request, machine: Machine, line: list[str], accepts_other_triggers: bool) -> None:
    """Write the tensors. If some songs are left out, raise SongsLeftOut once the others are ready."""
    assert request.tensor_dir
    is_in_place = os.path.realpath(request.folder) == os.path.realpath(request.tensor_dir)
    if is_in_place and not files_in(request.folder).songs:
        songs, jobs = add_hints_in_place(request, machine)
    else:
        plan = plan_songs(request)
        songs = plan.songs
        tell_of_remembered_flags(plan)
        plan.notes.tell()
        refuse_guesses(plan, songs, line, accepts_other_triggers)
        jobs = write_plan(plan, machine) if usable(songs) else []
    show_songs(songs)
    unchanged = sum(job.is_current and not job.needs_hints for job in still_good(jobs))
    say(f"{len(usable(songs))} songs are ready in {inline(request.tensor_dir)} ({unchanged} unchanged)")
    raise_if_left_out(songs)


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    line = ["prepare", *arguments]
    only_shows = options.dry_run or options.show is not None
    if only_shows:
        require_extra("audio", ["av", "tinytag"], "`prepare`")
    else:
        require_audio_extra("prepare")
    request = request_of(options.source, options.tensor_dir, vars(options))
    if only_shows:
        preview(plan_songs(request), options.show, line, options.add)
        return 0
    if not options.tensor_dir:
        raise InputError("--tensor-dir is required, except with --dry-run or --show")
    check_can_write(options.tensor_dir)
    prepare(request, Machine(options.checkpoint_dir, options.device), line, options.add)
    return 0

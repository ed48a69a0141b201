"""Drafts the caption, tempo, key and lyrics that songs lack, in NAME.draft.txt beside each song, for `prepare`."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterable

import torch
from huggingface_hub.utils import HFValidationError, validate_repo_id

from ...checkpoint import write_text
from ...decoder import install_folder
from ...runtime import (
    InputError,
    RunError,
    choose_device,
    detail,
    inline,
    is_out_of_memory,
    listing,
    require_extra,
    say,
    user_path,
)
from ..arguments import Flags, add_device_flag, add_model_flags, command_parser
from ..encoders.conditioning import release
from ..encoders.parts import require_audio_extra
from ..progress import with_progress
from ..song_text import INSTRUMENTAL
from ..songs.draft_file import draft_path, extended, open_keys, read_draft, with_miss_note
from ..songs.planning import Plan, plan_songs
from ..songs.prepare import add_text_flags, request_of
from ..songs.song import Song, usable
from ..songs.writing import Machine
from .captions import DEFAULT_SIZE, PLANNERS, planner_name
from .stages import DEFAULT_WHISPER, Drafting, Listen, Stage, stages_for


def add_model_choices(parser: Flags) -> None:
    sizes = ", ".join(PLANNERS)
    add = parser.add_argument
    add(
        "--caption-model",
        metavar="M",
        help=f"the planner that drafts captions: {sizes} or a folder (default: {DEFAULT_SIZE})",
    )
    add(
        "--whisper-model",
        metavar="M",
        help=f"the Whisper that drafts lyrics: a name or a folder (default: {DEFAULT_WHISPER})",
    )


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = command_parser("describe", __doc__)
    add = parser.add_argument
    add("folder", metavar="AUDIO_DIR", type=user_path, help="the songs")
    add("--captions", action="store_true", help="also draft a caption; --caption-model implies this")
    add("--lyrics", action="store_true", help="also draft the words and their language; --whisper-model implies this")
    add_model_choices(parser)
    add("--tensor-dir", type=user_path, help="a tensor folder, whose remembered flags count as they do for `prepare`")
    add_text_flags(parser)
    add_model_flags(parser, "turbo")
    parser.set_defaults(model=None)
    add_device_flag(parser)
    return parser.parse_args(arguments)


def check_whisper_model(name: str) -> None:
    folder = user_path(name)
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


def check(drafting: Drafting, machine: Machine) -> None:
    """Check the extras and the flags, as far as they can be judged without a download."""
    require_extra("describe", ["av", "transformers"], "`describe`")
    if drafting.caption_model:
        require_audio_extra("describe --captions")
        install_folder(machine.checkpoint_dir)
        planner_name(drafting.caption_model)
    if drafting.whisper_model:
        check_whisper_model(drafting.whisper_model)


def lacking_keys(song: Song, plan: Plan) -> list[str]:
    """Return the keys of a draft for which `prepare` would have no value."""
    description = song.description
    is_sung = description.lacks_lyrics or description.text.lyrics != INSTRUMENTAL
    is_one_song = song.path not in plan.sheets  # an album's tracks have no tempo or key in common
    lacks = {
        "caption": description.lacks_caption,
        "bpm": is_one_song and "bpm" not in description.origins,
        "key": is_one_song and "keyscale" not in description.origins,
        "language": is_sung and "language" not in description.origins,
        "lyrics": description.lacks_lyrics,
    }
    return [key for key, is_lacking in lacks.items() if is_lacking]


def keys_to_draft(song: Song, plan: Plan, stages: list[Stage]) -> list[str]:
    """Return the keys that are to be drafted for a song, and say why if there are none."""
    lacking = [key for stage in stages for key in stage.keys if key in lacking_keys(song, plan)]
    if not lacking:
        detail(f"{inline(song.name)}: lacks nothing")
        return []
    draft = read_draft(song.path)
    keys = [key for stage in stages for key in open_keys(draft, stage.keys, stage.model) if key in lacking]
    if not keys:
        detail(f"{inline(song.name)}: its draft stays as it is; delete that file to draft {', '.join(lacking)} again")
    return keys


def check_can_write_drafts(songs: Iterable[Song]) -> None:
    for folder in dict.fromkeys(song.path.parent for song in songs):
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            remedy = "copy the songs to a folder of your own"
            raise InputError(f"no draft can be written in {inline(folder)} ({error.strerror}); {remedy}") from error


def summary(key: str, value: object) -> str:
    if not value:
        return "the planner's answer has no caption" if key == "caption" else f"no clear {key}"
    return (
        f"lyrics of {len(list(filter(None, str(value).splitlines())))} lines" if key == "lyrics" else f"{key} {value}"
    )


def describe_song(song: Song, wanted: list[str], stage: Stage, listen: Listen) -> None:
    found = listen(song, wanted)
    # Listening takes a while, in which a person may have edited the draft.
    before = read_draft(song.path)
    keys = open_keys(before, wanted, stage.model)
    draft = before
    for key in keys:
        if found[key]:
            draft = extended(draft, key, str(found[key]))
        elif stage.model:
            draft = with_miss_note(draft, stage.model, key)
    if draft != before:
        write_text(draft_path(song.path), draft)
    outcome = ", ".join(summary(key, found[key]) for key in keys) or "its draft stays as it is"
    detail(f"{inline(song.name)}: {outcome}")


def run_stage(stage: Stage, keys_of: dict[Song, list[str]], device: torch.device) -> None:
    wanted = {song: [key for key in stage.keys if key in keys_of[song]] for song in usable(keys_of)}
    waiting = [song for song in wanted if wanted[song]]
    if not waiting:
        return
    say(f"{stage.title}: listening to {len(waiting)} of {len(keys_of)} songs")
    try:
        listen = stage.load(device)
        for song in with_progress(waiting, stage.title, lambda song: song.name):
            with song.left_out_if_bad():
                describe_song(song, wanted[song], stage, listen)
    except (RuntimeError, MemoryError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"out of memory; {stage.less_memory}. The drafts so far are kept") from error


def describe(plan: Plan, drafting: Drafting, machine: Machine) -> None:
    """Draft what the plan's songs lack. A song that cannot be read gets its `problem`, and the others go on."""
    if not plan.has_audio:
        raise InputError(f"{plan.request.folder} holds no songs; name the folder of the audio files")
    device = choose_device(machine.device)
    stages = stages_for(drafting, plan.recordings[0].flags.model, machine)
    keys_of = {}
    for song in usable(plan.recordings):
        with song.left_out_if_bad():
            keys_of[song] = keys_to_draft(song, plan, stages)
    check_can_write_drafts(song for song in keys_of if keys_of[song])
    for stage in stages:
        run_stage(stage, keys_of, device)
        release(device)
    if any(keys_of.values()) and any(draft_path(song.path).exists() for song in keys_of):
        say("These are drafts. Check NAME.draft.txt beside each song, and correct what is wrong.")


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    drafting = Drafting(
        caption_model=options.caption_model or (DEFAULT_SIZE if options.captions else None),
        whisper_model=options.whisper_model or (DEFAULT_WHISPER if options.lyrics else None),
    )
    machine = Machine(options.checkpoint_dir, options.device)
    check(drafting, machine)
    plan = plan_songs(request_of(options.folder, options.tensor_dir, vars(options)))
    describe(plan, drafting, machine)
    if failed := [song for song in plan.recordings if song.problem]:
        reasons = [inline(f"{song.name}: {song.problem}") for song in failed]
        raise InputError("\n  ".join([f"{listing(song.name for song in failed)} could not be described:", *reasons]))
    return 0

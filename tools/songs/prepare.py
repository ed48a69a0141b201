"""Turns a folder of songs into training tensors. Given a tensor folder, rebuilds its conditioning in a new one."""

import argparse
import os

from ...data import MAX_FRAMES, is_tensor_file
from ...decoder import FRAMES_PER_SECOND
from ...runtime import InputError, RunError, inline, require_extra, say, user_path, warn
from ...settings import Parser
from ..arguments import add_device_flag, add_encoding_flag, add_model_flags, command_parser, number
from ..encoders.conditioning import CAPTION_TOKENS, LYRIC_TOKENS
from ..encoders.parts import require_audio_extra
from .audio import SAMPLES_A_FRAME, read_audio
from .jobs import Job, healthy
from .overview import Learned, flags, in_full, table
from .planning import Plan
from .prompts import TAG_POSITIONS
from .song_folder import files_in
from .tensor_folder import refuse_if_in_use
from .writing import add_hints_in_place, write_plan

LONGEST_SECONDS = MAX_FRAMES // FRAMES_PER_SECOND


class SongsLeftOut(RunError):
    """The other songs are ready."""


def typed_text(text: str) -> str:
    if any("\ud800" <= letter <= "\udfff" for letter in text):  # how Python passes on bytes that it cannot decode
        raise argparse.ArgumentTypeError("it is not UTF-8 text; set the terminal to UTF-8, or write it in a file")
    return text.strip()


def seconds_or_off(text: str) -> float:
    return number(float)(text) and number(float, least=1, most=24 * 3600)(text)


def add_flags(parser: Parser) -> None:
    """All but those that training has too: --tensor-dir, --model, --checkpoint-dir and --device."""
    add = parser.add_argument
    add("--dry-run", action="store_true", help="only show what would be learned; loads no model and writes nothing")
    add("--show", metavar="NAME", help="only print this song's caption and lyrics, as the model will get them")
    add("--instrumental", action="store_true", help="nothing is sung in the songs that have no lyrics")
    add("--add", action="store_true", help="accept songs with another trigger word than those in the tensor folder")
    add("--dataset-json", type=lambda text: text and str(user_path(text)), help="a list of the songs that count")
    trigger = parser.add_mutually_exclusive_group().add_argument
    trigger("--trigger", type=typed_text, metavar="WORD", help="a word that is added to every caption")
    trigger("--no-trigger", dest="trigger", action="store_const", const="", help="drop the remembered trigger word")
    add("--tag-position", choices=TAG_POSITIONS, help="where the trigger word goes (default: prepend)")
    add("--caption", type=typed_text, metavar="TEXT", help="the caption of the songs that have none")
    percentage = number(float, least=0, most=100)
    add("--genre-ratio", type=percentage, metavar="PERCENT", help="of the songs, whose genre becomes their caption")
    add("--max-duration", type=seconds_or_off, metavar="SECONDS", help="keep only the start of each song; 0 is off")
    add("--split", type=seconds_or_off, metavar="SECONDS", help="cut longer recordings into pieces; 0 is off")
    hints = "what training needs for the apps' planner and for covers (default: on, for a new folder)"
    add("--hints", action=argparse.BooleanOptionalAction, help=hints)
    add("--normalize", choices=["none", "peak", "loudness"], help="to -1 dBFS, or to -14 LUFS (default: none)")
    add_encoding_flag(parser)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = command_parser("prepare", __doc__)
    parser.add_argument("source", metavar="AUDIO_DIR", type=user_path, help="the songs, or tensors to repair")
    parser.add_argument("--tensor-dir", type=user_path, help="the folder to write; it remembers the settings")
    add_model_flags(parser, "the one that the folder remembers, else turbo")
    parser.set_defaults(model=None)
    add_device_flag(parser)
    add_flags(parser)
    return parser.parse_args(arguments)


def writes(options: argparse.Namespace) -> bool:
    return not options.dry_run and options.show is None


def check(options: argparse.Namespace) -> None:
    """Refuses wrong flags, without reading a song or downloading anything."""
    if not writes(options):
        require_extra("audio", ["av", "tinytag"], "`prepare`")
    elif not options.tensor_dir:
        raise InputError("--tensor-dir is required, except with --dry-run or --show")
    else:
        require_audio_extra("prepare")
        place = next(path for path in (options.tensor_dir, *options.tensor_dir.parents) if os.path.lexists(path))
        if not place.is_dir():
            raise InputError(f"{inline(place)} is not a folder; give another --tensor-dir")
        refuse_if_in_use(options.tensor_dir)
    if not options.source.is_dir():
        raise InputError(f"{inline(options.source)} is not a folder; name the folder that holds the songs")
    if (options.split or 0) > LONGEST_SECONDS:
        raise InputError(f"--split cannot be {options.split:g}; it must be at most {LONGEST_SECONDS}")
    if options.dataset_json and not os.path.isfile(options.dataset_json):
        raise InputError(f"--dataset-json {inline(options.dataset_json)} is not a file; check the path")


def learned(job: Job) -> Learned:
    audio = f"{job.recording.fingerprint} from frame {job.piece.start if job.piece else 0}"
    return Learned(job.entry.name, job.frames / FRAMES_PER_SECOND, job.text, job.entry.sources, audio)


def show_songs(jobs: list[Job], in_detail: bool = False) -> None:
    for job in healthy(jobs):
        if in_detail and not job.piece and not is_tensor_file(job.entry.path):
            with job.entry.left_out_if_bad():  # the prompt states the length, which only decoding gives exactly
                job.frames = read_audio(job.entry.path, job.settings.max_duration).shape[1] // SAMPLES_A_FRAME
    songs = [learned(job) for job in healthy(jobs)]
    say("\n".join(["", *([line for song in songs for line in in_full(song)] if in_detail else table(songs)), ""]))
    for flag in flags(songs):
        warn(flag)


def preview(options: argparse.Namespace) -> list[Job]:
    plan = Plan(options, writes=False)
    show_songs(plan.jobs, in_detail=options.show is not None)
    plan.refuse_guesses()
    if options.show is None:
        say(f"{len(healthy(plan.jobs))} songs would be prepared; nothing was written")
    else:
        say(f"Nothing was written. Past {CAPTION_TOKENS} and {LYRIC_TOKENS:,} tokens these are cut, with a warning")
    return plan.jobs


def write(options: argparse.Namespace) -> list[Job]:
    is_in_place = os.path.realpath(options.source) == os.path.realpath(options.tensor_dir)
    if is_in_place and not files_in(options.source).songs:
        jobs = add_hints_in_place(options)
    else:
        plan = Plan(options, writes=True)
        plan.refuse_guesses()
        jobs = plan.jobs
        if healthy(jobs):
            write_plan(plan, options)
    show_songs(jobs)
    unchanged = sum(job.is_current and not job.needs_hints for job in healthy(jobs))
    say(f"{len(healthy(jobs))} songs are ready in {inline(options.tensor_dir)} ({unchanged} unchanged)")
    return jobs


def run(options: argparse.Namespace) -> None:
    """options: those of `add_flags`, and `source`, `tensor_dir`, `model`, `checkpoint_dir` and `device`.

    A model of None is the one that the folder remembers. No model stays in memory. If some songs were left out, it
    raises SongsLeftOut once the others are ready.
    """
    check(options)
    jobs = write(options) if writes(options) else preview(options)
    if failed := [inline(f"{job.entry.name}: {job.entry.problem}") for job in jobs if job.entry.problem]:
        raise SongsLeftOut("\n  ".join([f"{len(failed)} of {len(jobs)} songs were left out:", *failed]))


def main(arguments: list[str]) -> int:
    run(parse(arguments))
    return 0

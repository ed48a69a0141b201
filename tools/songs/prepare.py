"""Turns a folder of songs into training tensors. Given a tensor folder, rebuilds its conditioning in a new one."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

from ...checkpoint import locked
from ...data import MAX_FRAMES, is_tensor_file
from ...decoder import FRAMES_PER_SECOND
from ...settings import RunError, choose_device, inline, is_out_of_memory, require_extra, say, warn
from ..arguments import add_device_flag, add_encoding_flag, add_model_flags, command_parser, number, user_path
from ..encoders.conditioning import CAPTION_TOKENS, LYRIC_TOKENS, Conditioner
from ..encoders.parts import VAE_FOLDER, find_part, require_audio_extra
from ..models import find_model
from .audio import SAMPLE_RATE, check_length, read_audio, survey
from .hinting import Hinting, folder_has_hints
from .jobs import Job, healthy, left_out_if_bad
from .overview import Learned, flags, in_full, table
from .planning import find_jobs, is_in_place
from .preparation import Preparation
from .prompts import TAG_POSITIONS
from .stored import latents_fingerprint, stored_latents
from .tensor_folder import files_by_name, refuse_if_in_use


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = command_parser("prepare", __doc__)
    add = parser.add_argument
    add("source", metavar="AUDIO_DIR", type=user_path, help="the songs, or tensors to repair")
    add("--tensor-dir", type=user_path, help="the folder to write")
    add("--dry-run", action="store_true", help="only show what would be learned; loads no model and writes nothing")
    add("--show", metavar="NAME", help="only print this song's caption and lyrics, as the model will get them")
    add_model_flags(parser, "turbo")
    add("--dataset-json", type=user_path, help="the official app's dataset file; it decides which songs count")
    trigger = parser.add_mutually_exclusive_group().add_argument
    trigger("--trigger", type=str.strip, help="a word that is added to every caption; the folder remembers it")
    trigger("--no-trigger", action="store_true", help="drop the trigger word that the folder remembers")
    add("--tag-position", choices=TAG_POSITIONS, help="where the trigger word goes (default: prepend)")
    add("--caption", type=str.strip, metavar="TEXT", help="the caption of the songs that have none")
    percentage = number(float, least=0, most=100)
    add("--genre-ratio", type=percentage, metavar="PERCENT", help="of the songs, whose genre becomes their caption")
    add("--max-duration", type=number(float, least=1), help="keep only so many seconds of each song")
    seconds = number(float, least=1, most=MAX_FRAMES // FRAMES_PER_SECOND)
    add("--split", type=seconds, metavar="SECONDS", help="cut longer recordings into pieces of at most this length")
    add("--hints", action="store_true", help="add what training needs for the apps' planner and for covers")
    add("--normalize", choices=["none", "peak", "loudness"], default="none", help="to -1 dBFS, or to -14 LUFS")
    add_encoding_flag(parser)
    add_device_flag(parser)
    options = parser.parse_args(arguments)
    if not options.tensor_dir and not options.dry_run and options.show is None:
        parser.error("--tensor-dir is required, except with --dry-run or --show")
    return options


def learned(job: Job, seconds: float, fingerprint: str) -> Learned:
    return Learned(job.entry.name, seconds, job.text, job.entry.sources, fingerprint)


def foreseen(job: Job, options: argparse.Namespace) -> Learned:
    path = job.entry.path
    max_seconds = options.max_duration
    if job.piece:
        return learned(job, job.frames / FRAMES_PER_SECOND, f"{job.song_id} from frame {job.piece.start}")
    if is_tensor_file(path):
        seconds = len(stored_latents(path)) / FRAMES_PER_SECOND
        seconds = min(seconds, max_seconds or seconds)
        return learned(job, seconds, latents_fingerprint(path))
    found = survey(path, max_seconds)
    check_length(found.seconds * SAMPLE_RATE)
    if options.show is not None:  # the prompt states the length, which only decoding gives exactly
        return learned(job, read_audio(path, max_seconds).shape[1] / SAMPLE_RATE, found.fingerprint)
    return learned(job, found.seconds, found.fingerprint)


def dry_run(jobs: list[Job], options: argparse.Namespace) -> list[Learned]:
    songs = []
    for job in healthy(jobs):
        with left_out_if_bad(job):
            songs.append(foreseen(job, options))
    return songs


def wants_hints(options: argparse.Namespace, is_from_tensors: bool) -> bool:
    if options.hints:
        return True
    for folder in [options.tensor_dir, options.source] if is_from_tensors else [options.tensor_dir]:
        if folder_has_hints(folder):
            say(f"{inline(folder)} has hints, so every song gets them, as with --hints")
            return True
    return False


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    with locked(folder):
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError("out of memory; close other programs, or add --device cpu. Encoded audio is kept") from error


def encode_all(jobs: list[Job], options: argparse.Namespace, conditioner: Conditioner) -> None:
    model = conditioner.model
    is_repair = is_tensor_file(jobs[0].entry.path)
    vae = None if is_repair else find_part(VAE_FOLDER, options.checkpoint_dir, model)
    hinting = Hinting(options.tensor_dir, conditioner) if wants_hints(options, is_repair) else None
    say(f"{'Repairing' if is_repair else 'Preparing'} {len(jobs)} songs for {model} on {conditioner.device}, in fp32")
    with writing(options.tensor_dir):
        preparation = Preparation(options, conditioner, vae)
        preparation.begin(jobs)
        if hinting:
            hinting.begin()
        preparation.encode(jobs)
        if hinting:
            hinting.add(jobs)
        preparation.finish(jobs)


def only_add_hints(jobs: list[Job], options: argparse.Namespace, conditioner: Conditioner) -> None:
    """The folder is not marked as unfinished, since it can be trained on after each file."""
    hinting = Hinting(options.tensor_dir, conditioner)
    say(f"Adding hints to {len(jobs)} songs for {conditioner.model} on {conditioner.device}, in fp32")
    with writing(options.tensor_dir):
        hinting.begin()
        hinting.add(jobs)


def write_all(jobs: list[Job], options: argparse.Namespace) -> list[Learned]:
    model = find_model(options.model, options.checkpoint_dir)
    conditioner = Conditioner(model, options.checkpoint_dir, choose_device(options.device))
    if only_gains_hints(jobs, options):
        only_add_hints(jobs, options, conditioner)
    else:
        encode_all(jobs, options, conditioner)
    files = files_by_name(options.tensor_dir)
    return [learned(job, job.frames / FRAMES_PER_SECOND, latents_fingerprint(files[job.name])) for job in healthy(jobs)]


def only_gains_hints(jobs: list[Job], options: argparse.Namespace) -> bool:
    return is_tensor_file(jobs[0].entry.path) and is_in_place(options)


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    writes = not options.dry_run and options.show is None
    if writes:
        require_audio_extra("prepare")
        refuse_if_in_use(options.tensor_dir)
    else:
        require_extra("audio", ["av"], "`prepare`")
    jobs = find_jobs(options)
    songs = write_all(jobs, options) if writes else dry_run(jobs, options)

    shown = table(songs) if options.show is None else [line for song in songs for line in in_full(song)]
    say("\n".join(["", *shown, ""]))
    for flag in flags(songs):
        warn(flag)
    if writes:
        unchanged = sum(job.is_current for job in healthy(jobs))
        say(f"{len(songs)} songs are ready in {inline(options.tensor_dir)} ({unchanged} unchanged)")
    elif options.show is None:
        say(f"{len(songs)} songs would be prepared; nothing was written")
    else:
        say(f"Nothing was written. Past {CAPTION_TOKENS} and {LYRIC_TOKENS:,} tokens these are cut, with a warning")
    if failed := [inline(f"{job.entry.name}: {job.entry.problem}") for job in jobs if job.entry.problem]:
        fate = "got no hints" if only_gains_hints(jobs, options) else "were left out"
        raise RunError("\n  ".join([f"{len(failed)} of {len(jobs)} songs {fate}:", *failed]))
    return 0

"""Turns a folder of songs into training tensors. Given a tensor folder, rebuilds its conditioning in a new one."""

import argparse
import dataclasses
from collections import Counter
from typing import Any, NamedTuple

from ...base_model import find_model
from ...cli import require_extra
from ...console import InputError, RunError, inline, listing, say, warn
from ...decoder import FRAMES_PER_SECOND
from ...device import choose_device, is_out_of_memory
from ...files import locked
from ...song_files import AUDIO_SUFFIXES, UNFINISHED_PREPARE, song_paths, tensor_files_in
from ..arguments import add_device_flag, add_encoding_flag, add_model_flags, command_parser, number, user_path
from ..encoders.conditioning import Conditioner
from ..encoders.parts import VAE_FOLDER, find_part, require_audio_extra
from .audio import SAMPLE_RATE, check_length, survey
from .languages import language_warning
from .lists import DatasetFile
from .overview import Learned, flags, table
from .preparation import Job, Preparation, healthy, left_out_if_bad
from .prompts import TAG_POSITIONS, TEXT_FIELDS, SongText, read_values
from .record import Entry, Notes
from .sidecars import read_songs
from .stored import latents_fingerprint, stored_entry, stored_latents
from .tensor_folder import digest, refuse_if_in_use, tensor_name


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = command_parser("prepare", __doc__)
    add = parser.add_argument
    add("source", metavar="AUDIO_DIR", type=user_path, help="the songs, or tensors to repair")
    add("--tensor-dir", type=user_path, help="the folder to write")
    add("--dry-run", action="store_true", help="only show what would be learned; loads no model and writes nothing")
    add_model_flags(parser, "turbo")
    add("--dataset-json", type=user_path, help="the official app's dataset file; it decides which songs count")
    add("--trigger", help="a word that is added to every caption")
    add("--tag-position", choices=TAG_POSITIONS, help="where the trigger word goes (default: prepend)")
    percentage = number(float, least=0, most=100)
    add("--genre-ratio", type=percentage, metavar="PERCENT", help="of the songs, whose genre becomes their caption")
    add("--max-duration", type=number(float, least=1), help="keep only so many seconds of each song")
    add("--normalize", choices=["none", "peak", "loudness"], default="none", help="to -1 dBFS, or to -14 LUFS")
    add_encoding_flag(parser)
    add_device_flag(parser)
    options = parser.parse_args(arguments)
    if not options.tensor_dir and not options.dry_run:
        parser.error("--tensor-dir is required, unless this is a --dry-run")
    return options


class Found(NamedTuple):
    entries: list[Entry]
    genre_ratio: float
    is_repair: bool


def find_songs(options: argparse.Namespace) -> Found:
    source = options.source
    if not source.is_dir():
        raise InputError(f"{source} is not a folder; name the folder that holds the songs")
    dataset = DatasetFile(options.dataset_json, options.encoding) if options.dataset_json else None
    genre_ratio = options.genre_ratio
    if genre_ratio is None:
        genre_ratio = dataset.genre_ratio() if dataset else 0
    if entries := read_songs(source, dataset, options.encoding):
        usable = [entry for entry in entries if not entry.problem]
        stems = Counter(entry.path.with_suffix("") for entry in usable)
        if twins := [entry.name for entry in usable if stems[entry.path.with_suffix("")] > 1]:
            warn(f"{listing(twins)} differ only in format, and each counts as a song; move copies out of the folder")
        return Found(entries, genre_ratio, is_repair=False)

    if not tensor_files_in(source):
        raise InputError(f"{source} holds no songs ({' '.join(AUDIO_SUFFIXES)}) and no tensors; name another folder")
    if options.tensor_dir and source.resolve() == options.tensor_dir.resolve():
        raise InputError(f"{source} is repaired into a new folder, and left as it is; give another --tensor-dir")
    if (source / UNFINISHED_PREPARE).exists():
        raise InputError(f"`prepare` has not finished {source}; run it again on the songs first")
    if options.normalize != "none":
        raise InputError(f"{source} holds tensors, and --normalize needs the audio; leave it out")
    return Found([stored_entry(path) for path in song_paths(source)], genre_ratio, is_repair=True)


def apply_genre_ratio(entries: list[Entry], percent: float) -> None:
    """Chooses by a digest of the names, so that a second run chooses the same songs."""
    free = [entry for entry in entries if "genre" in entry.fields and "prompt_override" not in entry.fields]
    wanted = int(len(entries) * percent / 100)
    if wanted > len(free):
        warn(f"a genre ratio of {percent:g}% means {wanted} songs, but {len(free)} have a genre and no prompt_override")
    for entry in sorted(free, key=lambda entry: digest(entry.name))[:wanted]:
        entry.fields["prompt_override"] = "genre"


def with_trigger_flags(text: SongText, options: argparse.Namespace) -> SongText:
    """A song's own trigger word may be inside its caption too, where it would stay beside a new one."""
    if not options.trigger and not options.tag_position:
        return text
    old = text.custom_tag
    new = (options.trigger or old).strip()
    caption = text.caption
    if old:
        caption = caption.removeprefix(f"{old}, ").removesuffix(f", {old}")
    if caption == old and new != old:
        caption = ""
    position = options.tag_position or text.tag_position
    return dataclasses.replace(text, caption=caption, custom_tag=new, tag_position=position)


def chosen_text(entry: Entry, values: dict[str, Any], options: argparse.Namespace, notes: Notes) -> SongText:
    given = SongText(**{name: values[name] for name in TEXT_FIELDS if name in values})
    if warning := language_warning(given.language):
        notes.add(entry.name, warning)
    text = with_trigger_flags(given, options)
    if given.custom_tag not in ("", text.custom_tag):
        notes.add(entry.name, f"--trigger replaces the trigger word {given.custom_tag!r}, in the caption too")
    if values.get("is_instrumental") is False and not entry.has_lyrics:
        notes.add(entry.name, "it is marked as not instrumental, but has no lyrics; add them")

    wants_genre = values.get("prompt_override") == "genre"
    lacks_caption = not text.caption and text.tag_position != "replace"
    if text.genre and (wants_genre or lacks_caption):
        if not wants_genre:
            notes.add(entry.name, "it has no caption; its genre stands in")
        entry.sources["caption"] = entry.sources["genre"]
        return dataclasses.replace(text, caption=text.genre)
    if wants_genre:
        notes.add(entry.name, "its prompt_override asks for the genre, but it has none; the caption is used")
    return text


def plan_jobs(found: Found, options: argparse.Namespace) -> list[Job]:
    apply_genre_ratio([entry for entry in found.entries if not entry.problem], found.genre_ratio)
    notes = Notes()
    jobs = []
    for entry in found.entries:
        values, doubts = read_values(entry.fields)
        for doubt in doubts:
            notes.add(entry.name, f"{doubt}. It is left out")
        entry.sources = {name: source for name, source in entry.sources.items() if name in values}
        name = entry.name if found.is_repair else tensor_name(entry.name)
        jobs.append(Job(entry, name, chosen_text(entry, values, options, notes), values.get("repeat")))
    notes.tell()
    if repeated := [job.entry.name for job in jobs if (job.repeat or 1) > 1]:
        say(f"The `repeat` of {listing(repeated)} is stored, and counts only when training with --song-repeats")
    return jobs


def learned(job: Job, seconds: float, fingerprint: str) -> Learned:
    return Learned(job.entry.name, seconds, job.text, job.entry.sources, fingerprint)


def foreseen(job: Job, max_seconds: float | None, is_repair: bool) -> Learned:
    path = job.entry.path
    if is_repair:
        seconds = len(stored_latents(path)) / FRAMES_PER_SECOND
        seconds = min(seconds, max_seconds or seconds)
        return learned(job, seconds, latents_fingerprint(path))
    found = survey(path, max_seconds)
    check_length(found.seconds * SAMPLE_RATE)
    return learned(job, found.seconds, found.fingerprint)


def dry_run(jobs: list[Job], options: argparse.Namespace, is_repair: bool) -> list[Learned]:
    songs = []
    for job in healthy(jobs):
        with left_out_if_bad(job):
            songs.append(foreseen(job, options.max_duration, is_repair))
    return songs


def encode_all(jobs: list[Job], options: argparse.Namespace, is_repair: bool) -> list[Learned]:
    model = find_model(options.model, options.checkpoint_dir)
    conditioner = Conditioner(model, options.checkpoint_dir, choose_device(options.device))
    vae = None if is_repair else find_part(VAE_FOLDER, options.checkpoint_dir, model)
    say(f"{'Repairing' if is_repair else 'Preparing'} {len(jobs)} songs for {model} on {conditioner.device}, in fp32")
    with locked(options.tensor_dir):
        preparation = Preparation(options, conditioner, vae)
        try:
            preparation.run(jobs)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError("out of memory; close other programs, or add --device cpu. Encoded audio is kept") from error
        return [
            learned(job, job.frames / FRAMES_PER_SECOND, latents_fingerprint(preparation.folder.file(job.name)))
            for job in healthy(jobs)
        ]


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    if options.dry_run:
        require_extra("audio", ["av"], "`prepare`")
    else:
        require_audio_extra("prepare")
        refuse_if_in_use(options.tensor_dir)
    found = find_songs(options)
    jobs = plan_jobs(found, options)
    if options.dry_run:
        songs = dry_run(jobs, options, found.is_repair)
        outcome = f"{len(songs)} songs would be prepared; nothing was written"
    else:
        songs = encode_all(jobs, options, found.is_repair)
        unchanged = sum(job.is_current for job in jobs)
        outcome = f"{len(songs)} songs are ready in {inline(options.tensor_dir)} ({unchanged} unchanged)"

    say("\n".join(["", *table(songs), ""]))
    for flag in flags(songs):
        warn(flag)
    say(outcome)
    if failed := [inline(f"{job.entry.name}: {job.entry.problem}") for job in jobs if job.entry.problem]:
        raise RunError("\n  ".join([f"{len(failed)} of {len(jobs)} songs were left out:", *failed]))
    return 0

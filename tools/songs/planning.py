"""From the folder that `prepare` is given to the songs that it will make, before any model loads."""

import argparse
from collections import Counter
from pathlib import PurePosixPath

from ...data import AUDIO_SUFFIXES, UNFINISHED_PREPARE, song_paths, tensor_files_in
from ...settings import InputError, inline, listing, warn
from .cues import CueSheets
from .hinting import stored_job
from .jobs import Job
from .lists import DatasetFile
from .pieces import cut_recordings
from .record import Entry, Notes, folded
from .sidecars import read_songs
from .stored import stored_entry
from .texts import plan_jobs

FOR_AUDIO = ("normalize", "split")
CHANGE_SONGS = ("trigger", "no_trigger", "tag_position", "caption", "genre_ratio", "max_duration", "dataset_json")


def flags_given(options: argparse.Namespace, names: tuple[str, ...]) -> list[str]:
    return [f"--{name.replace('_', '-')}" for name in names if getattr(options, name) not in (None, False, "none")]


def is_in_place(options: argparse.Namespace) -> bool:
    return bool(options.tensor_dir) and options.source.resolve() == options.tensor_dir.resolve()


def tensor_jobs(options: argparse.Namespace, genre_ratio: float) -> list[Job]:
    source = options.source
    if not tensor_files_in(source):
        raise InputError(f"{source} holds no songs ({' '.join(AUDIO_SUFFIXES)}) and no tensors; name another folder")
    if (source / UNFINISHED_PREPARE).exists():
        raise InputError(f"`prepare` has not finished {source}; run it again on the songs first")
    if flags := flags_given(options, FOR_AUDIO):
        raise InputError(f"{source} holds tensors, and {flags[0]} needs the audio; leave it out")
    if is_in_place(options):
        if not options.hints:
            raise InputError(f"{source} is repaired into a new folder, and left as it is; give another --tensor-dir")
        if flags := flags_given(options, CHANGE_SONGS):
            raise InputError(f"{source} itself can only gain hints; for {flags[0]}, give another --tensor-dir")
        return [stored_job(path) for path in song_paths(source)]

    entries = [stored_entry(path) for path in song_paths(source)]
    notes = Notes()
    for entry in entries:
        entry.note_lyrics(notes)
    notes.tell()
    return plan_jobs(entries, genre_ratio, options)


def warn_of_twins(entries: list[Entry]) -> None:
    usable = [entry for entry in entries if not entry.problem]
    stems = Counter(entry.path.with_suffix("") for entry in usable)
    if twins := [entry.name for entry in usable if stems[entry.path.with_suffix("")] > 1]:
        warn(f"{listing(twins)} differ only in format, and each counts as a song; move copies out of the folder")


def jobs_named(jobs: list[Job], name: str) -> list[Job]:
    """By its path within the folder, else by its file's name, else by that without the suffix. In any letter case."""
    wanted = folded(name.replace("\\", "/"))
    for part in (str, lambda path: path.name, lambda path: path.stem, lambda path: str(path.with_suffix(""))):
        if found := [job for job in jobs if folded(part(PurePosixPath(job.entry.name))) == wanted]:
            return found
    return []


def find_jobs(options: argparse.Namespace) -> list[Job]:
    """With --show, only those of that name."""
    source = options.source
    if not source.is_dir():
        raise InputError(f"{source} is not a folder; name the folder that holds the songs")
    dataset = DatasetFile(options.dataset_json, options.encoding) if options.dataset_json else None
    genre_ratio = options.genre_ratio
    if genre_ratio is None:
        genre_ratio = dataset.genre_ratio() if dataset else 0
    entries = read_songs(source, dataset, options.encoding, reads_cue_sheets=True)
    warn_of_twins(entries)
    sheets = CueSheets(source, entries, options.encoding).of_recording if entries else {}
    jobs = plan_jobs(entries, genre_ratio, options) if entries else tensor_jobs(options, genre_ratio)
    if options.show is None:
        return cut_recordings(jobs, sheets, options)

    if named := jobs_named(jobs, options.show):
        return cut_recordings(named, sheets, options)
    recording, _, number = options.show.rpartition("#")
    pieces = cut_recordings(jobs_named(jobs, recording), sheets, options)
    if named := [job for job in pieces if job.entry.name.endswith(f"#{number}") or job.entry.problem]:
        return named
    names = listing(job.entry.name for job in pieces or jobs)
    raise InputError(f"--show: {inline(source)} has no song {options.show!r}; name one of {names}")

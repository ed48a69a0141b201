"""Long recordings as several songs: a cue sheet's tracks, and the pieces of --split with their share of the lyrics."""

import argparse
import contextlib
import dataclasses
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...decoder import FRAMES_PER_SECOND
from ...settings import InputError, inline, say, warn
from .audio import NOT_FINITE, SAMPLES_A_FRAME, AudioReader, check_length, survey
from .cues import Sheet, Track
from .cuts import hear, quiet_cuts
from .jobs import Job, Piece, left_out_if_bad
from .overview import aligned
from .prompts import INSTRUMENTAL
from .tensor_folder import piece_name

SURVEY_ERROR = 0.02  # a length that is taken without decoding may be this share too short


class Stretch(NamedTuple):
    start: int
    end: int
    song_id: str
    reason: str  # for its start


def frame_at(seconds: float) -> int:
    return round(seconds * FRAMES_PER_SECOND)


def clock(frame: int) -> str:
    minutes, frames = divmod(frame, 60 * FRAMES_PER_SECOND)
    return f"{minutes}:{frames / FRAMES_PER_SECOND:05.2f}"


def song_stretches(
    job: Job, reader: AudioReader, end: float, reason: str, options: argparse.Namespace
) -> list[Stretch]:
    """Of the song that lies between the reader's position and the frame `end`."""
    first = reader.position // SAMPLES_A_FRAME
    song_id, powers = hear(reader, end)
    if not np.isfinite(powers).all():
        raise InputError(NOT_FINITE)
    if options.max_duration:
        powers = powers[: frame_at(options.max_duration)]
    cuts = []
    if options.split and len(powers):
        line_starts = [frame_at(seconds) - first for seconds, _ in job.entry.timed_lyrics]
        cuts = quiet_cuts(powers, math.floor(options.split * FRAMES_PER_SECOND), line_starts)
    return [
        Stretch(first + start, first + stop, song_id, "a quiet moment" if start else reason)
        for start, stop in itertools.pairwise([0, *cuts, len(powers)])
    ]


def stretches_of(job: Job, sheet: Sheet | None, options: argparse.Namespace) -> list[Stretch]:
    """What comes before a sheet's first track goes with that track."""
    tracks = sheet.tracks if sheet else [Track(0, "")]
    ends = [*(track.start for track in tracks[1:]), math.inf]
    stretches = []
    with contextlib.closing(AudioReader(job.entry.path)) as reader:
        for number, (track, end) in enumerate(zip(tracks, ends, strict=True), 1):
            reason = f"track {number} {track.title}".strip() if sheet else "the start"
            stretches += song_stretches(job, reader, end, reason, options)
    if sheet and stretches[-1].start == stretches[-1].end:
        length = clock(reader.position // SAMPLES_A_FRAME)
        raise InputError(
            f"it ends at {length}, but {sheet.name} starts a track at {clock(tracks[-1].start)}; "
            "correct or remove the sheet"
        )
    if len(stretches) > 1:  # an uncut song is checked when it is encoded
        reader.check_damage()
    return stretches


def lyrics_of(stretch: Stretch, timed_lyrics: list[tuple[float, str]]) -> str:
    lines = [line for seconds, line in timed_lyrics if stretch.start <= max(0, frame_at(seconds)) < stretch.end]
    return "\n".join(lines).strip() or INSTRUMENTAL


def has_untimed_lyrics(job: Job) -> bool:
    return job.text.lyrics != INSTRUMENTAL and not job.entry.timed_lyrics


def piece_job(whole: Job, number: int, stretch: Stretch, sheet: Sheet | None) -> Job:
    lyrics = INSTRUMENTAL if whole.text.lyrics == INSTRUMENTAL else lyrics_of(stretch, whole.entry.timed_lyrics)
    entry = dataclasses.replace(whole.entry, name=f"{whole.entry.name}#{number}", sources=dict(whole.entry.sources))
    if lyrics == INSTRUMENTAL:
        entry.sources.pop("lyrics", None)
    job = dataclasses.replace(
        whole,
        entry=entry,
        name=piece_name(whole.name, number),
        text=dataclasses.replace(whole.text, lyrics=lyrics),
        piece=Piece(stretch.start, stretch.end, whole.name, is_of_a_track=sheet is not None),
        song_id=stretch.song_id,
        frames=stretch.end - stretch.start,
    )
    with left_out_if_bad(job):
        check_length(job.frames * SAMPLES_A_FRAME)
    return job


def tell_cuts(whole: Job, sheet: Sheet | None, pieces: list[Job], stretches: list[Stretch]) -> None:
    rows: list[dict[str, object]] = [
        {"piece": job.entry.name, "from": clock(stretch.start), "to": clock(stretch.end), "starts at": stretch.reason}
        for job, stretch in zip(pieces, stretches, strict=True)
    ]
    by_sheet = f", by {sheet.name}" if sheet else ""
    say("\n  ".join([inline(f"{whole.entry.name} is cut into {len(pieces)} pieces{by_sheet}:"), *aligned(rows)]))


def tell_of_lost_lyrics(whole: Job, stretches: list[Stretch], options: argparse.Namespace) -> None:
    name = inline(whole.entry.name)
    if has_untimed_lyrics(whole):
        warn(
            f"{name}: its lyrics have no times and cannot be divided, so its pieces get none, and any singing in them "
            "would be learned as instrumental. Give the lines times in an .lrc file, or prepare it without --split"
        )
    end = stretches[-1].end
    late = [line for seconds, line in whole.entry.timed_lyrics if line.strip() and frame_at(seconds) >= end]
    if late and not options.max_duration:
        warn(f"{name}: the lyrics from {late[0][:40]!r} on are timed after its end, and are left out; check the times")


def may_be_too_long(job: Job, options: argparse.Namespace) -> bool:
    if not options.split:
        return False
    return survey(job.entry.path, options.max_duration).seconds > (1 - SURVEY_ERROR) * options.split


def pieces_of(job: Job, sheet: Sheet | None, options: argparse.Namespace) -> list[Job]:
    """The job itself, if it needs no cut."""
    if sheet and has_untimed_lyrics(job) and not options.split:
        warn(
            f"{inline(job.entry.name)} is not cut at the tracks of {inline(sheet.name)}, since its lyrics have no "
            "times and cannot be divided; give the lines times in an .lrc file"
        )
        return [job]
    if not sheet and not may_be_too_long(job, options):
        return [job]
    stretches = stretches_of(job, sheet, options)
    if len(stretches) == 1:
        return [job]
    pieces = [piece_job(job, number, stretch, sheet) for number, stretch in enumerate(stretches, 1)]
    tell_cuts(job, sheet, pieces, stretches)
    tell_of_lost_lyrics(job, stretches, options)
    return pieces


def cut_recordings(jobs: list[Job], sheets: dict[Path, Sheet], options: argparse.Namespace) -> list[Job]:
    all_jobs = []
    for job in jobs:
        pieces = [job]
        if not job.entry.problem:
            with left_out_if_bad(job):
                pieces = pieces_of(job, sheets.get(job.entry.path), options)
        all_jobs += pieces
    return all_jobs


class PieceReader:
    """Keeps its place in a recording, so that pieces that are read in their order cost one decoding in all."""

    def __init__(self) -> None:
        self.reader: AudioReader | None = None

    def read(self, path: Path, piece: Piece) -> Tensor:
        start = piece.start * SAMPLES_A_FRAME
        end = piece.end * SAMPLES_A_FRAME
        if not self.reader or self.reader.path != path or self.reader.position > start:
            self.close()
            self.reader = AudioReader(path)
        for _ in self.reader.seconds_until(start):
            pass
        samples = self.reader.read(end - start)
        if self.reader.position != end:
            raise InputError("it changed while it was being prepared; run the command again")
        return self.reader.as_audio(samples)

    def close(self) -> None:
        if self.reader:
            self.reader.close()

"""Long recordings as several songs: a cue sheet's tracks, and the pieces of --split with their share of the lyrics.

Every cut lies between two of the model's frames, so that the pieces lose none.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import math
from array import array
from pathlib import Path

import numpy as np
from torch import Tensor

from ...decoder import FRAMES_PER_SECOND
from ...runtime import InputError, inline, say, warn
from .audio import NOT_FINITE, SAMPLES_A_FRAME, AudioReader
from .cues import Sheet, Track
from .jobs import Job, Piece
from .overview import aligned
from .prompts import INSTRUMENTAL

QUIET_FRAMES = 7  # a moment's level is heard over 0.28 s on each side, so that a gap between two beats is no pause
AS_QUIET = 10 ** (1 / 10)  # moments within 1 dB of the quietest count as equal, and the latest of them is taken
SHORTEST_REST = 0.1  # of the limit
SURVEY_ERROR = 0.02  # a length that is taken without decoding may be this share too short


def hear(reader: AudioReader, end_frame: float = math.inf) -> tuple[str, np.ndarray]:
    """From the reader's position: the song_id, which is a digest of the samples, and the power of each frame."""
    digest = hashlib.sha256()
    powers = array("d")
    for second in reader.seconds_until(end_frame * SAMPLES_A_FRAME):
        digest.update(second.data)
        frames = len(second) // SAMPLES_A_FRAME
        by_frame = second[: frames * SAMPLES_A_FRAME].reshape(frames, 2 * SAMPLES_A_FRAME)
        powers.extend(np.square(by_frame, dtype=np.float64).mean(1))
    return digest.hexdigest()[:32], np.array(powers)


def song_id_of(path: Path) -> str:
    with contextlib.closing(AudioReader(path)) as reader:
        return hear(reader)[0]


def levels_at_cuts(powers: np.ndarray) -> np.ndarray:
    """The power around the start of each frame, weighted by nearness."""
    weights = np.hanning(2 * QUIET_FRAMES + 2)[1:-1]
    return np.convolve(np.pad(powers, QUIET_FRAMES, "edge"), weights / weights.sum(), "valid")


def quietest(levels: np.ndarray) -> int:
    neighbours = np.pad(levels, 1, constant_values=math.inf)
    is_dip = (levels <= neighbours[:-2]) & (levels <= neighbours[2:])
    return int(np.flatnonzero(is_dip & (levels <= AS_QUIET * levels.min()))[-1])


def quiet_cuts(powers: np.ndarray, limit: int, line_starts: list[int]) -> list[int]:
    """The frames at which the second and later pieces start. Each piece ends in the second half of its limit."""
    levels = levels_at_cuts(powers)
    cuts = []
    start = 0
    while len(powers) - start > limit:
        earliest = start + limit // 2
        latest = min(start + limit, len(powers) - math.ceil(SHORTEST_REST * limit))
        cut = earliest + quietest(levels[earliest : latest + 1])
        # A line is often stamped a moment before it is sung, which would leave its words in the piece before.
        start = min((line for line in line_starts if max(earliest, cut - QUIET_FRAMES) <= line < cut), default=cut)
        cuts.append(start)
    return cuts


def frame_at(seconds: float) -> int:
    return round(seconds * FRAMES_PER_SECOND)


def clock(frame: int) -> str:
    minutes, frames = divmod(frame, 60 * FRAMES_PER_SECOND)
    return f"{minutes}:{frames / FRAMES_PER_SECOND:05.2f}"


def track_pieces(job: Job, reader: AudioReader, end: float, track: int, reason: str) -> list[Piece]:
    """Of the song that lies between the reader's position and the frame `end`."""
    first = reader.position // SAMPLES_A_FRAME
    song_id, powers = hear(reader, end)
    if not np.isfinite(powers).all():
        raise InputError(NOT_FINITE)
    powers = powers[: frame_at(job.settings.max_duration) or None]
    cuts = []
    if job.settings.split and len(powers):
        line_starts = [frame_at(seconds) - first for seconds, _ in job.entry.timed_lyrics]
        cuts = quiet_cuts(powers, math.floor(job.settings.split * FRAMES_PER_SECOND), line_starts)
    return [
        Piece(first + start, first + stop, track, song_id, "a quiet moment" if start else reason)
        for start, stop in itertools.pairwise([0, *cuts, len(powers)])
    ]


def pieces_of(job: Job, sheet: Sheet | None) -> list[Piece]:
    """What comes before a sheet's first track goes with that track."""
    tracks = sheet.tracks if sheet else [Track(0, "")]
    ends = [*(track.start for track in tracks[1:]), math.inf]
    pieces = []
    with contextlib.closing(AudioReader(job.entry.path)) as reader:
        for number, (track, end) in enumerate(zip(tracks, ends, strict=True), 1):
            reason = f"track {number} {track.title}".strip() if sheet else "the start"
            pieces += track_pieces(job, reader, end, number if sheet else 0, reason)
    if sheet and pieces[-1].start == pieces[-1].end:
        length = clock(reader.position // SAMPLES_A_FRAME)
        last = clock(tracks[-1].start)
        raise InputError(f"it ends at {length}, but {sheet.name} starts a track at {last}; correct or remove the sheet")
    if len(pieces) > 1:  # an uncut song is checked when it is encoded
        reader.check_damage()
    return pieces


def piece_job(whole: Job, number: int, piece: Piece) -> Job:
    lines = [line for seconds, line in whole.entry.timed_lyrics if piece.start <= frame_at(seconds) < piece.end]
    lyrics = "\n".join(lines).strip() or INSTRUMENTAL
    entry = dataclasses.replace(whole.entry, name=f"{whole.entry.name}#{number}", sources=dict(whole.entry.sources))
    if lyrics == INSTRUMENTAL:
        entry.sources.pop("lyrics", None)
    return dataclasses.replace(
        whole,
        entry=entry,
        name=f"{whole.name.removesuffix('.pt')}-{number:03}.pt",
        text=dataclasses.replace(whole.text, lyrics=lyrics),
        piece=piece,
        frames=piece.end - piece.start,
    )


def cut(job: Job, sheet: Sheet | None) -> list[Job]:
    """The job itself, if it needs no cut."""
    name = inline(job.entry.name)
    split = job.settings.split
    has_untimed_lyrics = job.text.lyrics != INSTRUMENTAL and not job.entry.timed_lyrics
    may_be_too_long = split and job.frames > (1 - SURVEY_ERROR) * split * FRAMES_PER_SECOND - 1
    if has_untimed_lyrics and (sheet or may_be_too_long):  # its pieces would be learned as instrumental
        warn(f"{name} is not cut, since its lyrics have no times and cannot be divided; time them in an .lrc file")
        return [job]
    pieces = pieces_of(job, sheet) if sheet or may_be_too_long else []
    if len(pieces) < 2:
        return [job]

    rows: list[dict[str, object]] = [
        {"piece": f"{name}#{number}", "from": clock(piece.start), "to": clock(piece.end), "starts at": piece.reason}
        for number, piece in enumerate(pieces, 1)
    ]
    say("\n  ".join([f"{name} is cut into {len(pieces)} pieces:", *aligned(rows)]))
    late = [line for seconds, line in job.entry.timed_lyrics if line.strip() and frame_at(seconds) >= pieces[-1].end]
    if late and not job.settings.max_duration:
        warn(f"{name}: the lyrics from {late[0][:40]!r} on are timed after its end, and are left out; check the times")
    return [piece_job(job, number, piece) for number, piece in enumerate(pieces, 1)]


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

"""Long recordings as several songs: a cue sheet's tracks, and the pieces of --split with their share of the lyrics.

Every cut lies between two of the model's frames, so that the pieces lose none.
"""

import contextlib
import itertools
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from ...decoder import FRAMES_PER_SECOND
from ...runtime import InputError
from ...settings import without
from ..audio import SAMPLES_A_FRAME, AudioReader, hear
from ..song_text import INSTRUMENTAL
from .cues import Sheet, Track
from .fields import Notes
from .overview import clock
from .song import Piece, Song

QUIET_FRAMES = 7  # a moment's level is heard over 0.28 s on each side, so that a gap between two beats is no pause
AS_QUIET = 10 ** (1 / 10)  # moments within 1 dB of the quietest count as equal, and the latest of them is taken
SHORTEST_REST = 0.1  # of the limit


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


def track_pieces(song: Song, reader: AudioReader, end: float, track: int, reason: str) -> list[Piece]:
    """Of the song that lies between the reader's position and the frame `end`."""
    first = reader.position // SAMPLES_A_FRAME
    song_id, powers = hear(reader, end)
    powers = powers[: frame_at(song.flags.max_duration) or None]
    cuts = []
    if song.flags.split and len(powers):
        line_starts = [frame_at(seconds) - first for seconds, _ in song.description.timed_lyrics]
        cuts = quiet_cuts(powers, math.floor(song.flags.split * FRAMES_PER_SECOND), line_starts)
    return [
        Piece(first + start, first + stop, track, song_id, "a quiet moment" if start else reason)
        for start, stop in itertools.pairwise([0, *cuts, len(powers)])
    ]


def pieces_of(song: Song, sheet: Sheet | None) -> list[Piece]:
    """What comes before a sheet's first track goes with that track."""
    tracks = sheet.tracks if sheet else [Track(0, "")]
    ends = [*(track.start for track in tracks[1:]), math.inf]
    pieces = []
    with contextlib.closing(AudioReader(song.path)) as reader:
        for number, (track, end) in enumerate(zip(tracks, ends, strict=True), 1):
            reason = f"track {number} {track.title}".strip() if sheet else "the start"
            pieces += track_pieces(song, reader, end, number if sheet else 0, reason)
    if sheet and pieces[-1].start == pieces[-1].end:
        length = clock(reader.position // SAMPLES_A_FRAME)
        last = clock(tracks[-1].start)
        raise InputError(f"it ends at {length}, but {sheet.name} starts a track at {last}; correct or remove the sheet")
    return pieces


def piece_song(whole: Song, number: int, piece: Piece) -> Song:
    """Return a piece as a song of its own, with the lines that start in it."""
    description = whole.description
    lines = [line for seconds, line in description.timed_lyrics if piece.start <= frame_at(seconds) < piece.end]
    lyrics = "\n".join(lines).strip() or INSTRUMENTAL
    description = replace(description, text=replace(description.text, lyrics=lyrics))
    if lyrics == INSTRUMENTAL and description.has_drafted_lyrics:  # that Whisper heard nothing there proves nothing
        origins = description.origins | {"lyrics": "--instrumental"}
        is_confirmed = whole.flags.instrumental
        description = replace(
            description,
            lacks_lyrics=not is_confirmed,
            origins=origins if is_confirmed else without(origins, ["lyrics"]),
        )
    tensor_name = f"{whole.whole_name.removesuffix('.pt')}-{number:03}.pt"
    return replace(whole, name=f"{whole.name}#{number}", tensor_name=tensor_name, description=description, piece=piece)


def cut(song: Song, sheet: Sheet | None, notes: Notes) -> list[Song]:
    """Return the song's pieces, or the song itself if it needs no cut."""
    timed_lyrics = song.description.timed_lyrics
    if not sheet and not 0 < song.flags.split * FRAMES_PER_SECOND < song.frames:
        return [song]
    if song.description.text.lyrics != INSTRUMENTAL and not timed_lyrics:
        notes.add(
            song.name, "it is not cut, since its lyrics have no times and cannot be divided; time them in an .lrc file"
        )
        return [song]
    pieces = pieces_of(song, sheet)
    if len(pieces) < 2:
        return [song]
    late = [line for seconds, line in timed_lyrics if line.strip() and frame_at(seconds) >= pieces[-1].end]
    if late and not song.flags.max_duration:
        notes.add(
            song.name, f"the lyrics from {late[0][:40]!r} on are timed after its end, and are left out; check the times"
        )
    return [piece_song(song, number, piece) for number, piece in enumerate(pieces, 1)]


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

"""Where a long song is cut. Every cut lies between two of the model's frames, so that the pieces lose none."""

import contextlib
import hashlib
import math
from array import array
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .audio import SAMPLES_A_FRAME, AudioReader

QUIET_FRAMES = 7  # a moment's level is heard over 0.28 s on each side, so that a gap between two beats is no pause
AS_QUIET = 10 ** (1 / 10)  # moments within 1 dB of the quietest count as equal, and the latest of them is taken
SHORTEST_REST = 0.1  # of the limit


class Heard(NamedTuple):
    """What is kept of a song's audio."""

    song_id: str  # a digest of its samples, so it gives away no name and does not change with the tags
    powers: np.ndarray  # of each frame


def hear(reader: AudioReader, end_frame: float = math.inf) -> Heard:
    """From the reader's position, which is the start of a frame."""
    digest = hashlib.sha256()
    powers = array("d")
    for second in reader.seconds_until(end_frame * SAMPLES_A_FRAME):
        digest.update(second.data)
        frames = len(second) // SAMPLES_A_FRAME
        by_frame = second[: frames * SAMPLES_A_FRAME].reshape(frames, 2 * SAMPLES_A_FRAME)
        powers.extend(np.square(by_frame, dtype=np.float64).mean(1))
    return Heard(digest.hexdigest()[:32], np.array(powers))


def song_id_of(path: Path) -> str:
    with contextlib.closing(AudioReader(path)) as reader:
        return hear(reader).song_id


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

"""One tensor file to make, and going through many."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...decoder import FRAMES_PER_SECOND
from ...settings import InputError, inline, say
from .prompts import SongText
from .record import Entry


class Piece(NamedTuple):
    """A stretch of a recording, in the model's frames."""

    start: int
    end: int
    whole_name: str  # of the tensor file that the uncut recording would have
    is_of_a_track: bool  # of a cue sheet, so that its song_id is not its recording's


@dataclass
class Job:
    entry: Entry
    name: str  # of its tensor file
    text: SongText
    repeat: int | None = None
    given_caption: str = ""  # by --caption, now or earlier
    piece: Piece | None = None
    song_id: str = ""
    frames: int = 0  # an estimate, until its latents are there
    recording_key: str = ""  # the audio key of its whole audio file
    audio_key: str = ""  # changes with all that decides the latents
    text_key: str = ""  # and this with all that decides the file
    is_silent: bool = False
    is_current: bool = False

    @property
    def seconds(self) -> int:
        return self.frames // FRAMES_PER_SECOND


def healthy(jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if not job.entry.problem]


@contextlib.contextmanager
def left_out_if_bad(job: Job) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        job.entry.problem = str(error)


def time_text(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def with_progress(jobs: list[Job], what: str, costs: list[int]) -> Iterator[Job]:
    """In plain lines, which a notebook and a log show too. `costs` are the songs' shares of the work."""
    started = time.monotonic()
    total = sum(costs)
    done = 0
    for number, (job, cost) in enumerate(zip(jobs, costs, strict=True), 1):
        line = f"{what} {number} of {len(jobs)}: {inline(job.entry.name)}"
        if done:
            line += f" (about {time_text((time.monotonic() - started) * (total - done) / done)} left)"
        say(line)
        yield job
        done += cost

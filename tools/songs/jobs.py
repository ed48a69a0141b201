"""One tensor file to make."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...decoder import FRAMES_PER_SECOND
from .audio import Survey
from .prompts import SongText
from .record import Entry
from .sources import Settings


class Piece(NamedTuple):
    """A stretch of a recording, in the model's frames."""

    start: int
    end: int
    track: int  # of a cue sheet, from 1; 0 without one
    song_id: str
    reason: str  # for its start


@dataclass
class Job:
    entry: Entry
    text: SongText
    settings: Settings
    recording: Survey
    name: str = ""  # of its tensor file
    whole_name: str = ""  # of the one that its uncut recording would have
    repeat: int | None = None
    piece: Piece | None = None
    frames: int = 0  # an estimate, until its latents are there
    recording_key: str = ""  # the audio key of its whole audio file
    audio_key: str = ""  # changes with all that decides the latents
    text_key: str = ""  # and this with all that decides the tensors
    metadata: dict[str, Any] = field(default_factory=dict)
    is_current: bool = False  # whether its file has the right tensors, hints aside
    needs_hints: bool = False

    @property
    def seconds(self) -> int:
        return self.frames // FRAMES_PER_SECOND


def healthy(jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if not job.entry.problem]

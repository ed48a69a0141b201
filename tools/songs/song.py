"""A song on its way from a file to its tensors."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ...runtime import InputError
from ..audio import SAMPLE_RATE, SAMPLES_A_FRAME, Recording
from ..song_text import SongText


@dataclass(frozen=True)
class SongFlags:
    """The flags of `prepare` that hold for one song. A tensor folder that the user names remembers them."""

    dataset_json: str = ""
    model: str = "turbo"
    split: float = 0
    max_duration: float = 0
    caption: str = ""
    trigger: str | None = None  # empty after --no-trigger
    tag_position: str | None = None
    genre_ratio: float | None = None
    normalize: str = "none"
    encoding: str | None = None
    hints: bool = True
    instrumental: bool = False
    # These two are no flags. They are what the tensor folder's other songs had when this one joined them.
    folder_trigger: str = ""
    folder_tag_position: str = "prepend"


@dataclass(frozen=True)
class Description:
    """All that is learned with a song's audio, and where each part came from."""

    text: SongText = SongText()
    origins: dict[str, str] = field(default_factory=dict)  # for each field that has a value
    timed_lyrics: list[tuple[float, str]] = field(default_factory=list)  # seconds and line, if the lyrics have times
    repeat: int | None = None
    lacks_caption: bool = True  # its genre may stand in
    lacks_lyrics: bool = False  # and nobody has said that it is an instrumental, which stops the command
    has_drafted_lyrics: bool = False


class Piece(NamedTuple):
    """A stretch of a recording, in the model's frames."""

    start: int
    end: int
    track: int  # of a cue sheet, from 1; 0 without one
    song_id: str  # the fingerprint of its track, or of the whole recording
    reason: str  # for its start


@dataclass(eq=False)
class Song:
    """An audio file or a piece of one. Each stage of `planning` fills in the next fields."""

    path: Path
    name: str  # its path within the folder, with forward slashes
    file_digest: str = ""
    recording: Recording = Recording("", 0, 2)
    flags: SongFlags = SongFlags()
    genre_ratio_of_list: float = 0  # which counts without --genre-ratio
    description: Description = field(default_factory=Description)
    whole_name: str = ""  # of the tensor file that the uncut recording would have
    tensor_name: str = ""
    piece: Piece | None = None
    encoded_frames: int = 0  # once its latents are there
    problem: InputError | None = None  # why it is left out

    @property
    def frames(self) -> int:
        if self.encoded_frames:
            return self.encoded_frames
        if self.piece:
            return self.piece.end - self.piece.start
        kept_samples = round(self.flags.max_duration * SAMPLE_RATE) or self.recording.samples
        return min(self.recording.samples, kept_samples) // SAMPLES_A_FRAME

    @contextlib.contextmanager
    def left_out_if_bad(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.problem = self.problem or error


def usable(songs: Iterable[Song]) -> list[Song]:
    return [song for song in songs if not song.problem]

"""What a tensor folder holds, for `inspect`."""

from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

from ...data import (
    UNFINISHED_PREPARE,
    Song,
    TensorFiles,
    check_songs,
    listed_songs,
    one_line,
    song_warnings,
    tensor_files_in,
)
from ...decoder import FRAMES_PER_SECOND
from ...runtime import InputError, inline
from ..song_text import SongText, read_values
from .overview import SHOWN_FIELDS, Learned, aligned, flags, table
from .tensor_folder import STORED, latents_fingerprint, part_of, stored_metadata

UNFINISHED = "`prepare` has not finished this folder, so training refuses it; run `prepare` again"
EDITING_NOTE = "Captions and lyrics are encoded in the tensors. After editing one, run `prepare` again."


def learned_from(song: Song) -> Learned:
    metadata = stored_metadata(Path(song.location))
    values, _ = read_values({name: metadata.get(name) for name in ("lyrics", "bpm")})
    text = SongText(
        caption=song.caption,
        custom_tag=song.trigger,
        # As stored and not as we would read them, since this is what was encoded.
        keyscale=one_line(metadata.get("keyscale")),
        language=one_line(metadata.get("language")) or "unknown",
        **values,
    )
    recorded = part_of(part_of(metadata, "prepared"), "sources") or dict.fromkeys(SHOWN_FIELDS, STORED)
    sources = {str(name): str(source) for name, source in recorded.items()}
    return Learned(song.title, song.frames / FRAMES_PER_SECOND, text, sources, latents_fingerprint(Path(song.location)))


class StoredSizes(NamedTuple):
    """With the padding, which training drops."""

    frames: int
    rows: int
    width: int


def stored_sizes(song: Song) -> StoredSizes:
    stored = song.load()
    return StoredSizes(stored["attention_mask"].numel(), *stored["encoder_hidden_states"].shape[-2:])


def song_facts(song: Song, learned: Learned, sizes: StoredSizes) -> dict[str, Any]:
    return {
        "name": song.name,
        "title": song.title,
        "seconds": learned.seconds,
        "frames": song.frames,
        "padded_frames": sizes.frames - song.frames,
        "condition_rows": song.rows,
        "padded_rows": sizes.rows - song.rows,
        "caption": song.caption,
        "lyric_lines": len(learned.sung_lines),
        "first_words": learned.first_words,
        "bpm": learned.text.bpm,
        "keyscale": learned.text.keyscale,
        "language": learned.text.language,
        "sources": learned.sources,
    }


class TensorFacts:
    def __init__(self, folder: Path) -> None:
        is_unfinished = (folder / UNFINISHED_PREPARE).exists()
        if is_unfinished and not tensor_files_in(folder):
            raise InputError(f"{inline(folder)}: {UNFINISHED}")
        paths, doubts = listed_songs(folder)
        self.songs, self.problems, _ = check_songs(TensorFiles(folder, paths))
        self.learned = [learned_from(song) for song in self.songs]
        self.sizes = {song: stored_sizes(song) for song in self.songs}
        self.width = mode(sizes.width for sizes in self.sizes.values()) if self.songs else None
        self.problems += [
            f"{inline(song.name)}: its condition is {self.sizes[song].width} wide, the others' {self.width}"
            for song in self.songs
            if self.sizes[song].width != self.width
        ]
        if is_unfinished:
            self.problems.append(UNFINISHED)
        self.warnings = doubts + song_warnings(self.songs) + flags(self.learned)

    def as_dict(self) -> dict[str, Any]:
        return {
            "kind": "tensors",
            "song_count": len(self.songs),
            "minutes": sum(song.frames for song in self.songs) / FRAMES_PER_SECOND / 60,
            "condition_width": self.width,
            "made_by": sorted({song.family or "not recorded" for song in self.songs}),
            "songs": [
                song_facts(song, learned, self.sizes[song])
                for song, learned in zip(self.songs, self.learned, strict=True)
            ],
            "warnings": self.warnings,
            "problems": self.problems,
            "note": EDITING_NOTE,
        }

    def tables(self) -> list[str]:
        shapes: list[dict[str, object]] = [
            {
                "file": song.name,
                "frames": song.frames,
                "padded frames": self.sizes[song].frames - song.frames,
                "condition rows": song.rows,
                "padded rows": self.sizes[song].rows - song.rows,
            }
            for song in self.songs
        ]
        return [*aligned(shapes), "", *table(self.learned), ""]

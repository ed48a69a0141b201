"""What will be learned: a table with a song a line, and a warning for what spoils a run."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass

from ...decoder import FRAMES_PER_SECOND
from ...runtime import inline, listing
from ..arguments import WIDTH
from ..song_text import SongText
from .resolve import mention_of_vocals
from .song import Song
from .stamps import Line

SONGS_IN_BRIEF = 5
SHOWN_FIELDS = {"caption": "caption", "lyrics": "lyrics", "bpm": "bpm", "keyscale": "key", "language": "language"}


@dataclass
class Learned:
    """One song, as training will see it."""

    name: str
    seconds: float
    text: SongText
    sources: dict[str, str]
    fingerprint: str  # of its audio

    @property
    def caption(self) -> str:
        return " ".join(self.text.final_caption().split())

    @property
    def first_words(self) -> str:
        return clipped(" ".join(" / ".join(self.sung_lines).split()), 70)

    @property
    def length(self) -> str:
        minutes, seconds = divmod(round(self.seconds), 60)
        return f"{minutes}:{seconds:02}"

    @property
    def sung_lines(self) -> list[str]:
        return [line.strip() for line in self.text.lyrics.splitlines() if Line(line).is_sung]


def clock(frame: int) -> str:
    minutes, frames = divmod(frame, 60 * FRAMES_PER_SECOND)
    return f"{minutes}:{frames / FRAMES_PER_SECOND:05.2f}"


def columns_wide(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def clipped(text: str, width: int) -> str:
    """Return the text, cut to so many columns."""
    text = inline(text[: 2 * width])
    if columns_wide(text) <= width:
        return text
    while columns_wide(text) > width - 3:
        text = text[:-1]
    return text.rstrip(" /") + "..."


def aligned(rows: list[dict[str, object]]) -> list[str]:
    """Under their keys as headings."""
    if not rows:
        return []
    lines = [list(rows[0]), *([inline(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(columns_wide, column)) for column in zip(*lines, strict=True)]

    def padded(line: list[str]) -> str:
        return "  ".join(cell + " " * (width - columns_wide(cell)) for cell, width in zip(line, widths, strict=True))

    return [padded(line).rstrip() for line in lines]


def provenance(sources: dict[str, str]) -> str:
    fields_of = defaultdict(list)
    for name, label in SHOWN_FIELDS.items():
        if name in sources:
            fields_of[sources[name]].append(label)
    if len(fields_of) == 1:
        return next(iter(fields_of))
    return ", ".join(f"{source} ({' '.join(labels)})" for source, labels in fields_of.items())


def table(songs: list[Learned]) -> list[str]:
    """Return a line for each song that says where its text came from, and below it the start of that text."""
    rows: list[dict[str, object]] = [
        {
            "song": clipped(song.name, 28),
            "length": song.length,
            "bpm": song.text.bpm or "-",
            "key": clipped(song.text.keyscale or "-", 8),
            "language": clipped(song.text.language.replace("unknown", "-"), 8),
            "caption from": clipped(song.sources.get("caption", "-"), 17),
            "lyrics from": clipped(song.sources.get("lyrics", "-"), 17),
        }
        for song in songs
    ]
    lines = aligned(rows)[:1]
    for song, row in zip(songs, aligned(rows)[1:], strict=True):
        lines += [row, clipped(f"  caption: {song.caption or '-'}", WIDTH)]
        if song.sung_lines:
            count = "1 line" if len(song.sung_lines) == 1 else f"{len(song.sung_lines)} lines"
            lines.append(f"  lyrics: {song.first_words} ({count})")
    return lines


def in_brief(songs: list[Learned]) -> list[str]:
    """Return a few lines that name each song at most once, and show how the first ones' captions start."""
    minutes = sum(song.seconds for song in songs) / 60
    lines = [f"Learning from {len(songs)} songs, {minutes:.1f} minutes in all. --dry-run shows all their text."]
    rows: list[dict[str, object]] = [
        {
            "song": clipped(song.name, 28),
            "length": song.length,
            "lyrics from": clipped(song.sources.get("lyrics", "-"), 17),
            "caption": song.caption or "-",
        }
        for song in songs[:SONGS_IN_BRIEF]
    ]
    lines += [clipped(f"  {row}", WIDTH) for row in aligned(rows)]
    if others := [song.name for song in songs[SONGS_IN_BRIEF:]]:
        lines.append(clipped(f"  and {len(others)} more: {listing(others, len(others))}", WIDTH))
    return lines


def cuts_table(songs: list[Song]) -> list[str]:
    rows: list[dict[str, object]] = [
        {
            "piece": song.name,
            "from": clock(song.piece.start),
            "to": clock(song.piece.end),
            "starts at": song.piece.reason,
        }
        for song in songs
        if song.piece
    ]
    return aligned(rows)


def in_full(song: Learned) -> list[str]:
    """The two texts that the model gets, letter for letter."""
    return [
        f"{inline(song.name)}, from {inline(provenance(song.sources) or 'no description')}",
        "",
        "--- The caption, as the model gets it ---",
        *song.text.caption_prompt(int(song.seconds)).splitlines(),
        "",
        "--- The lyrics, as the model gets them ---",
        *song.text.lyric_prompt().splitlines(),
        "",
    ]


def flag_of(song: Learned) -> str | None:
    text = song.text
    if text.caption in ("", text.custom_tag) and text.tag_position != "replace":
        return "it has no caption; write one in a .caption.txt file beside the song"
    vocals = mention_of_vocals(song.caption)
    if vocals and not song.sung_lines:
        return (
            f"its caption says {vocals!r}, but it has no lyrics, so singing would be learned as instrumental; "
            "write them in a .lyrics.txt file beside the song, or draft them with `describe --lyrics`"
        )
    if re.fullmatch(r"\w{1,10}", text.lyrics):  # a stand-in such as `TBD`, or `no` in any language
        return f"its whole lyrics are {text.lyrics!r}; if nothing is sung, write [Instrumental]"
    return None


def flags(songs: list[Learned]) -> list[str]:
    """Return one warning for each cause, with all the songs that it concerns."""
    names_with_flag = defaultdict(list)
    names_with_audio = defaultdict(list)
    for song in songs:
        names_with_flag[flag_of(song)].append(song.name)
        names_with_audio[song.fingerprint].append(song.name)
    found = [f"{listing(names)}: {flag}" for flag, names in names_with_flag.items() if flag]
    for names in names_with_audio.values():
        if len(names) > 1:
            found.append(f"{listing(names)} are the same audio, which is then learned more than the rest; keep one")
    return found


def as_learned(song: Song) -> Learned:
    audio = f"{song.recording.fingerprint} from frame {song.piece.start if song.piece else 0}"
    return Learned(song.name, song.frames / FRAMES_PER_SECOND, song.description.text, song.description.origins, audio)

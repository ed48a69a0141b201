"""What will be learned: a table with a song a line, and a warning for what spoils a run."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass

from ...runtime import inline, listing
from .prompts import INSTRUMENTAL, SongText
from .stamps import Line

SHOWN_FIELDS = {"caption": "caption", "lyrics": "lyrics", "bpm": "bpm", "keyscale": "key", "language": "language"}
FIRST_WORDS_LETTERS = 28
VOICE = r"(?:vocals?|vocalists?|voices?|singers?|singing|sings|sung|rapper|rapping|rapped|lyrics)"
SPEAKS_OF_VOCALS = re.compile(rf"\b{VOICE}\b|人声|[男女]声|ボーカル|보컬|вокал", re.IGNORECASE)
MEANS_NO_WORDS = re.compile(
    rf"\b(?:no|non|not|without|wordless)[ -](?:(?!with |but |just |only )\w+ ){{0,3}}{VOICE}\b"
    rf"|\b{VOICE}[ -](?:free|less|like|chops?|samples?|pads?|bowls?)\b|无人声|ボーカルなし|без вокала",
    re.IGNORECASE,
)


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
    def sung_lines(self) -> list[str]:
        return [line.strip() for line in self.text.lyrics.splitlines() if Line(line).is_sung]

    @property
    def first_words(self) -> str:
        words = " ".join(" / ".join(self.sung_lines).split())
        return words if len(words) <= FIRST_WORDS_LETTERS else words[:FIRST_WORDS_LETTERS].rstrip(" /") + "..."


def columns_wide(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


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
    def row(song: Learned) -> dict[str, object]:
        minutes, seconds = divmod(round(song.seconds), 60)
        lines = "1 line" if len(song.sung_lines) == 1 else f"{len(song.sung_lines)} lines"
        return {
            "song": song.name,
            "length": f"{minutes}:{seconds:02}",
            "lyrics": "none" if song.text.lyrics == INSTRUMENTAL else lines,
            "first words": song.first_words or "-",
            "bpm": song.text.bpm or "-",
            "key": song.text.keyscale or "-",
            "language": "-" if song.text.language == "unknown" else song.text.language,
            "from": provenance(song.sources) or "-",
            "caption": song.caption or "-",
        }

    return aligned([row(song) for song in songs])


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
    vocals = SPEAKS_OF_VOCALS.search(MEANS_NO_WORDS.sub("", song.caption))
    if vocals and not song.sung_lines:
        return (
            f"its caption says {vocals[0]!r}, but it has no lyrics, so singing would be learned as instrumental; "
            "write them in a .lyrics.txt file beside the song, or draft them with `describe --lyrics`"
        )
    if re.fullmatch(r"\w{1,10}", text.lyrics):  # a stand-in such as `TBD`, or `no` in any language
        return f"its whole lyrics are {text.lyrics!r}; if nothing is sung, write [Instrumental]"
    return None


def flags(songs: list[Learned]) -> list[str]:
    found = [f"{inline(song.name)}: {flag}" for song in songs if (flag := flag_of(song))]
    names_of = defaultdict(list)
    for song in songs:
        names_of[song.fingerprint].append(song.name)
    for names in names_of.values():
        if len(names) > 1:
            found.append(f"{listing(names)} are the same audio, which is then learned more than the rest; keep one")
    return found

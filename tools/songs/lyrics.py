"""Lyrics as they are sung, from the text that a player, a site, a transcriber or a person wrote."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from ...settings import listing
from .prompts import INSTRUMENTAL
from .stamps import Line, going_back, read_sheet, timed_lines
from .unsung import (
    doubtful_lines,
    possible_translation,
    split_credits,
    split_site_text,
    split_translation,
    suggested_songs,
    with_unknown_stamps,
    without_markup,
)

TRANSCRIBER_HEADER = re.compile(r"# *Languages? *\n([^#]*)# *Lyrics?\b", re.IGNORECASE)
LANGUAGE_KEYS = ("la", "lang", "language")
MOST_QUOTED = 50  # lines in one warning


@dataclass
class Lyrics:
    text: str = ""
    language: str = ""  # as a header gives it
    timed: list[tuple[float, str]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # on the lines that are left out or doubted


def quoted(lines: Iterable[str], most: int = MOST_QUOTED) -> str:
    return listing((repr(line.strip()[:60]) for line in dict.fromkeys(lines)), most)


def examples(lines: Iterable[str]) -> str:
    """Of a pattern that runs through the whole song."""
    return quoted(lines, most=6)


def without_gaps(lines: list[Line]) -> list[Line]:
    """At most one empty line in a row, and none at either end."""
    kept: list[Line] = []
    for line in lines:
        if line.words or (kept and kept[-1].words):
            kept.append(line)
    return kept[:-1] if kept and not kept[-1].words else kept


def read_lyrics(text: str, is_lrc_file: bool = False, is_tag: bool = False) -> Lyrics:
    lyrics = Lyrics()
    if header := TRANSCRIBER_HEADER.match(text):
        lyrics.language = header[1].strip()
        text = text[header.end() :]
    page = without_markup(text).strip()
    text, site_text = split_site_text(page)
    sheet = read_sheet(text, is_lrc_file, is_tag)
    lines = sheet.lines
    credits: list[str] = []
    translation: list[str] = []
    if sheet.is_timed:
        # Subtitles put notes around what is sung.
        lines = [line._replace(words=line.words.strip("♪♫ ")) for line in lines]
        lines, credits = split_credits(lines)
    if sheet.is_lrc:
        lines, translation = split_translation(lines)
    if sheet.is_timed or sheet.is_lrc:
        lines = without_gaps(lines)

    lyrics.text = "\n".join(line.words for line in lines)
    if not lyrics.text and credits:
        lyrics.text = INSTRUMENTAL
    lyrics.language = next(
        (sheet.headers[key].strip() for key in LANGUAGE_KEYS if key in sheet.headers), lyrics.language
    )
    lyrics.timed = timed_lines(lines)
    restarts = going_back(lines) if sheet.is_lrc else []
    doubted_translation = possible_translation(lines, sheet.is_lrc)
    doubted = doubtful_lines(lines, sheet.headers) + suggested_songs(page)
    remarks = {
        "left out, as a lyrics site's own text: {}": quoted(site_text),
        "left out, as credits or a notice: {}": quoted(credits),
        "left out, as a translation, since each has the time of the line before: {}": examples(translation),
        "kept in the order typed, though the times start again at {}": examples(restarts),
        "kept, but perhaps a translation: {}. Delete what is not sung": examples(doubted_translation),
        "kept with what may be times: {}. Write times as [01:23.45]": examples(with_unknown_stamps(lines)),
        "kept, but perhaps not sung: {}. Delete such lines, and write a section or a singer as [Chorus] or [Anna]": (
            quoted(doubted)
        ),
    }
    lyrics.remarks = [remark.format(found) for remark, found in remarks.items() if found]
    return lyrics


def letters_of(line: Line) -> str:
    return re.sub(r"[\W_]+", "", line.words.casefold())


def with_times_of(timed: list[tuple[float, str]], text: str) -> list[tuple[float, str]]:
    """Typed lyrics get the times of others whose sung lines are the same, but for case and punctuation."""
    if not timed:
        return []
    known = [line for seconds, words in timed if (line := Line(words, seconds)).is_sung]
    lines = [Line(words) for words in text.split("\n")]
    if list(map(letters_of, known)) != [letters_of(line) for line in lines if line.is_sung]:
        return []
    times = (line.seconds for line in known)
    return timed_lines([Line(line.words, next(times)) if line.is_sung else line for line in lines])

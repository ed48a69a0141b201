"""The times in lyrics: LRC, subtitles, transcripts, and times that a person typed."""

import itertools
import re
from typing import NamedTuple
from xml.etree import ElementTree

from ...runtime import InputError

MOST_GROWTH = 20  # a stamp is a quarter as long as a usual line, so real files grow less than fivefold
TIME = r"\d{1,3}(?::\d\d){1,2}(?:[.,]\d{1,3})?"
SPAN = rf"({TIME})(?:\s*(?:-->|-|–)\s*{TIME})?"
STAMP = re.compile(rf"[\[(]{SPAN}[\])]\s*")
BARE_STAMP = re.compile(rf"{SPAN}(?:\s+-)?(?:\s+|$)")
WORD_STAMP = re.compile(rf"[<\[]{TIME}[>\]]")
STAMPED_MARK = re.compile(rf"^(\[[^\W\d][^\]\n]*\]) *[\[(]?{SPAN}[\])]?$", re.MULTILINE)
CUE_TIMES = re.compile(rf"({TIME}) *(?:--> *{TIME}(?: +\w+:\S+)*|,{TIME})")
VTT_REMARK = re.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)\b")
TTML_START = re.compile(r"(?:<\?xml[^>]*>\s*)?<tt\s[^>]*xmlns")
LRC_KEYS = (
    "ar|artist|al|album|ti|title|au|author|by|re|ve|version|id|la|lang|language|lr|length|offset|tool|encoding"
    "|hash|sign|qq|total|kana|#"
)
LRC_HEADER = re.compile(rf"\[({LRC_KEYS}):([^\]]*(?:\].*)?)\]", re.IGNORECASE)
LRC_STAMP = re.compile(rf"\[\d+:\d\d[.,]\d+\]|\[{TIME}\]\s*\[{TIME}\]|\[\d+:\d\d:[6-9]\d\]")
SECTION_MARK = re.compile(r"\[[^\]]*\]")
# LRC names the singer as v1, or as male, female and duet, or before the first word's time.
VOICE_MARK = re.compile(rf"(?:[vV]\d+|[MFD男女合])[:：]|[(（【][男女合][)）】]|\w+[:：] *(?=<{TIME}>)")


class Line(NamedTuple):
    words: str
    seconds: float | None = None

    @property
    def is_sung(self) -> bool:
        """Neither empty nor a mark such as [Chorus]."""
        return bool(self.words.strip()) and not SECTION_MARK.fullmatch(self.words.strip())


class StampedRow(NamedTuple):
    times: list[float]
    words: str


def seconds_of(time: str, has_hundredths: bool = False) -> float:
    """Of mm:ss.xx or hh:mm:ss.xx. Some players write LRC's hundredths after a second colon."""
    parts = [float(part) for part in time.replace(",", ".").split(":")]
    if has_hundredths and len(parts) == 3 and not re.search("[.,]", time):
        minutes, seconds, hundredths = parts
        return 60 * minutes + seconds + hundredths / 100
    return sum(part * 60**place for place, part in enumerate(reversed(parts)))


def without_word_stamps(words: str) -> str:
    return " ".join(WORD_STAMP.sub("", words).split())


def words_in(element: ElementTree.Element) -> str:
    if element.tag.rpartition("}")[2] == "br":
        return "\0"
    if {"x-translation", "x-roman"} & set(element.attrib.values()):
        return ""
    return (element.text or "") + "".join(words_in(part) + (part.tail or "") for part in element)


def read_ttml(text: str) -> list[Line]:
    lines = []
    try:
        for paragraph in ElementTree.fromstring(text).iterfind(".//{*}p"):
            begin = re.fullmatch(rf"({TIME}|\d+(?:\.\d+)?)s?", paragraph.get("begin", ""))
            seconds = seconds_of(begin[1]) if begin else None
            lines += [Line(" ".join(words.split()), seconds) for words in words_in(paragraph).split("\0")]
    except (ElementTree.ParseError, RecursionError) as error:
        raise InputError(f"the TTML is not valid ({error}); correct it") from error
    return lines


def read_cues(rows: list[str], cue_times: re.Pattern[str]) -> list[Line]:
    """SRT, WebVTT, SBV and transcripts: each cue is a line of times, with its number above and its words below."""
    is_vtt = rows[0].startswith("WEBVTT")
    times_words = any(WORD_STAMP.search(row) for row in rows)
    lines: list[Line] = []
    seconds = None
    is_remark = False
    for before, row, after in zip(["", *rows], rows, [*rows[1:], ""], strict=False):
        if cue := cue_times.fullmatch(row):
            seconds = seconds_of(cue[1])
            is_remark = False
            continue
        if not before:
            is_remark = is_vtt and VTT_REMARK.match(row) is not None
        names_a_cue = "-->" in after and CUE_TIMES.fullmatch(after) and (row.isdigit() or (is_vtt and not before))
        # Automatic captions time each word of a new line, and show the line again while it scrolls away.
        scrolls_away = times_words and lines and row == lines[-1].words and not WORD_STAMP.search(row)
        if row and not (is_remark or names_a_cue or scrolls_away):
            lines.append(Line(without_word_stamps(row), seconds))
    return lines


def split_stamps(row: str, stamp: re.Pattern[str], is_lrc: bool) -> StampedRow:
    times: list[float] = []
    start = 0
    while match := stamp.match(row, start):
        times.append(seconds_of(match[1], has_hundredths=is_lrc))
        start = match.end()
        if stamp is BARE_STAMP or not row.startswith(row[0], start):  # another kind of time belongs to the words
            break
    if times and is_lrc and (voice := VOICE_MARK.match(row, start)):
        start = voice.end()
    return StampedRow(list(dict.fromkeys(times)), without_word_stamps(row[start:]))


def in_the_order_typed(rows: list[StampedRow]) -> list[Line]:
    return [Line(words, times[0] if times else None) for times, words in rows]


def in_the_order_sung(rows: list[StampedRow]) -> list[Line]:
    """A line with several times comes once for each. Lines without one, such as [Chorus], go with the next."""
    groups: list[tuple[float, list[str]]] = []
    waiting: list[str] = []
    for times, words in rows:
        waiting.append(words)
        if times:
            groups += [(time, waiting) for time in times]
            waiting = []
    most_letters = MOST_GROWTH * sum(len("[00:00.00]") * len(times) + len(words) + 1 for times, words in rows)
    ordered = []
    for time, (*untimed, timed) in sorted(groups, key=lambda group: group[0]):
        ordered += [*map(Line, untimed), Line(timed, time)]
        most_letters -= len("\n".join([*untimed, timed]))
        if most_letters < 0:
            raise InputError(f"the times repeat the lyrics to over {MOST_GROWTH} times the text's length; correct them")
    return [*ordered, *map(Line, waiting)]


def is_ordered_by_its_times(rows: list[StampedRow], is_from_a_player: bool) -> bool:
    """A person's times may start again, as after [Side B], and two times on every line may be its start and end."""
    stamped = [times for times, words in rows if times and Line(words).is_sung]
    in_turn = [time for times in stamped for time in times]
    if len(in_turn) > len(stamped):
        return len(stamped) == 1 or any(len(times) != 2 for times in stamped) or in_turn != sorted(in_turn)
    comes_again = len(set(in_turn)) <= 2 * len(in_turn) / 3  # as where a translation follows in a block of its own
    has_headings = any(words and not (times and Line(words).is_sung) for times, words in rows)
    return (is_from_a_player or comes_again) and not has_headings


def without_stamps(text: str, is_from_a_player: bool) -> tuple[list[Line], dict[str, str]] | None:
    """The lines and LRC's headers, or None for plain text. Only LRC is sorted."""
    rows = [row.strip() for row in text.split("\n")]
    worded = [row for row in rows if Line(row).is_sung]
    if rows[0].startswith("WEBVTT") or any(map(CUE_TIMES.fullmatch, rows)):
        return read_cues(rows, CUE_TIMES), {}
    lone_stamps = [row for row in worded if BARE_STAMP.fullmatch(row)]
    if len(set(lone_stamps)) > 1 and lone_stamps[0] in worded[:2] and 6 * len(lone_stamps) >= len(worded):
        return read_cues(rows, BARE_STAMP), {}

    has_header = LRC_HEADER.fullmatch(rows[0]) and (is_from_a_player or rows[0].startswith(("[ar:", "[ti:", "[al:")))
    if has_header or any(map(STAMP.match, rows)):
        is_from_a_player = is_from_a_player or bool(has_header)
        is_lrc = is_from_a_player or any(map(LRC_STAMP.match, rows))
        headers = {header[1].lower(): header[2].strip() for header in map(LRC_HEADER.fullmatch, rows) if header}
        stamped = [split_stamps(row, STAMP, is_lrc) for row in rows if not LRC_HEADER.fullmatch(row)]
        is_sorted = is_lrc and is_ordered_by_its_times(stamped, is_from_a_player)
        return in_the_order_sung(stamped) if is_sorted else in_the_order_typed(stamped), headers
    if len(set(worded)) > 1 and all(map(BARE_STAMP.match, worded)):  # one line may be "3:00 in the morning"
        return in_the_order_typed([split_stamps(row, BARE_STAMP, is_lrc=False) for row in rows]), {}
    return None


def timed_lines(lines: list[Line]) -> list[tuple[float, str]]:
    """Every line with a time, or none if most sung lines lack one or the times go back.

    A sung line without a time goes with the line before it. Empty lines and marks go with the next sung line.
    """
    sung = [line for line in lines if line.is_sung]
    stated = [line.seconds for line in sung if line.seconds is not None]
    if 2 * len(stated) <= len(sung) or any(later < earlier for earlier, later in itertools.pairwise(stated)):
        return []
    if len(stated) > 1 and not stated[-1]:  # some programs stamp every line with 00:00
        return []
    timed: list[tuple[float, str]] = []
    seconds = stated[0]
    for count, line in enumerate(lines, 1):
        if line.is_sung and line.seconds is not None:
            seconds = line.seconds
        if line.is_sung or count == len(lines):
            timed += [(seconds, waiting.words) for waiting in lines[len(timed) : count]]
    return timed

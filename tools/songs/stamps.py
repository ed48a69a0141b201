"""The times in lyrics: LRC, subtitles, transcripts, and times that a person typed."""

import itertools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ...settings import InputError

MOST_GROWTH = 20  # a stamp is a quarter as long as a usual line, so real files grow less than fivefold
TIME = r"\d{1,3}(?::\d\d){1,2}(?:[.,]\d{1,3})?"
SPAN = rf"({TIME})(?:\s*(?:-->|-|–)\s*{TIME})?"
STAMP = re.compile(rf"[\[(]{SPAN}[\])]\s*")
BARE_STAMP = re.compile(rf"{SPAN}(?:\s+-)?(?:\s+|$)")
LONE_STAMP = re.compile(SPAN)
WORD_STAMP = re.compile(rf"[<\[]{TIME}[>\]]")
STAMPED_MARK = re.compile(rf"^(\[[^\W\d][^\]\n]*\]) *[\[(]?{SPAN}[\])]?$", re.MULTILINE)
CUE_TIMES = re.compile(rf"({TIME}) *(?:--> *{TIME}(?: +\w+:\S+)*|,{TIME})")
VTT_REMARK = re.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)\b")
LRC_KEYS = (
    "ar|artist|al|album|ti|title|au|author|by|re|ve|version|id|la|lang|language|lr|length|offset|tool|encoding"
    "|hash|sign|qq|total|kana|#"
)
LRC_HEADER = re.compile(rf"\[({LRC_KEYS}):.*\]", re.IGNORECASE)
LRC_STAMP = re.compile(r"\[\d+:\d\d[.,]\d+\]")
ONLY_IN_LRC = re.compile(rf"\[{TIME}\]\s*\[{TIME}\]|\[\d+:\d\d:[6-9]\d\]")  # two times, or hundredths after a colon
SECTION_MARK = re.compile(r"\[[^\]]*\]")
# LRC names the singer as v1, or as male, female and duet. Whatever stands before the first word's time is a name too.
VOICE_MARK = re.compile(rf"(?:[vV]\d+|[MFD男女合])[:：]|[(（【][男女合][)）】]|[^<>:：]{{1,30}}[:：] *(?=<{TIME}>)")


class Line(NamedTuple):
    words: str
    seconds: float | None = None
    voice: str = ""

    @property
    def is_sung(self) -> bool:
        """Neither empty nor a mark such as [Chorus]."""
        return bool(self.words.strip()) and not SECTION_MARK.fullmatch(self.words.strip())


@dataclass
class Sheet:
    """Lyrics without their stamps."""

    lines: list[Line]
    is_timed: bool = False
    is_lrc: bool = False
    headers: dict[str, str] = field(default_factory=dict)


def seconds_of(time: str, has_hundredths: bool = False) -> float:
    """Of mm:ss.xx or hh:mm:ss.xx. Some players write LRC's hundredths after a second colon."""
    parts = [float(part) for part in time.replace(",", ".").split(":")]
    if has_hundredths and len(parts) == 3 and not re.search("[.,]", time):
        minutes, seconds, hundredths = parts
        return 60 * minutes + seconds + hundredths / 100
    return sum(part * 60**place for place, part in enumerate(reversed(parts)))


def without_word_stamps(words: str) -> str:
    return " ".join(WORD_STAMP.sub("", words).split())


def read_subtitles(rows: list[str]) -> list[Line]:
    """SRT, WebVTT and SBV: each cue is a line of times, with its number above and its words below."""
    is_vtt = rows[0].startswith("WEBVTT")
    times_words = any(WORD_STAMP.search(row) for row in rows)
    lines: list[Line] = []
    seconds = None
    is_remark = False
    for before, row, after in zip(["", *rows], rows, [*rows[1:], ""], strict=False):
        if cue := CUE_TIMES.fullmatch(row):
            seconds = seconds_of(cue[1])
            is_remark = False
            continue
        if not before:
            is_remark = is_vtt and VTT_REMARK.match(row) is not None
        names_a_cue = CUE_TIMES.fullmatch(after) and (row.isdigit() or (is_vtt and not before))
        # Automatic captions time each word of a new line, and show the line again while it scrolls away.
        scrolls_away = times_words and lines and row == lines[-1].words and not WORD_STAMP.search(row)
        if row and not (is_remark or names_a_cue or scrolls_away):
            lines.append(Line(without_word_stamps(row), seconds))
    return lines


def read_transcript(rows: list[str]) -> list[Line]:
    """Each time has a line of its own, above its words."""
    lines = []
    seconds = None
    for row in rows:
        if stamp := LONE_STAMP.fullmatch(row):
            seconds = seconds_of(stamp[1])
        elif row:
            lines.append(Line(row, seconds))
    return lines


class StampedRow(NamedTuple):
    times: list[float]
    line: Line


def split_stamps(row: str, stamp: re.Pattern[str], is_lrc: bool) -> StampedRow:
    times: list[float] = []
    start = 0
    while match := stamp.match(row, start):
        times.append(seconds_of(match[1], has_hundredths=is_lrc))
        start = match.end()
        if stamp is BARE_STAMP:  # a second time belongs to the words
            break
    voice = VOICE_MARK.match(row, start) if times and is_lrc else None
    words = without_word_stamps(row[voice.end() if voice else start :])
    return StampedRow(list(dict.fromkeys(times)), Line(words, times[0] if times else None, voice[0] if voice else ""))


def starts_again(rows: list[StampedRow]) -> bool:
    """Whether the times go back after a heading, such as [Side B]."""
    latest = 0.0
    is_after_heading = False
    for times, line in rows:
        is_after_heading = is_after_heading or bool(SECTION_MARK.fullmatch(line.words) or (line.words and not times))
        if times and is_after_heading and times[0] < latest:
            return True
        if times and line.is_sung:
            latest = times[0]
            is_after_heading = False
    return False


def in_the_order_sung(rows: list[StampedRow], most_letters: int) -> list[Line]:
    """A line with several times comes once for each. Lines without one, such as [Chorus], go with the next."""
    groups: list[tuple[float, list[Line]]] = []
    waiting: list[Line] = []
    size = 0
    for times, line in rows:
        waiting.append(line)
        if times:
            groups += [(time, waiting) for time in times]
            size += len(times) * sum(len(line.words) + 1 for line in waiting)
            waiting = []
    if size > most_letters:
        raise InputError(f"the times repeat the lyrics to over {MOST_GROWTH} times the text's length; correct them")
    groups.sort(key=lambda group: group[0])
    ordered = []
    for time, (*untimed, timed) in groups:
        ordered += [*untimed, timed._replace(seconds=time)]
    return ordered + waiting


def gives_starts_and_ends(rows: list[StampedRow]) -> bool:
    """Whether every line has two times, and the second comes before the next line."""
    pairs = [times for times, line in rows if times and line.is_sung]
    in_turn = [time for times in pairs for time in times]
    return len(pairs) > 1 and all(len(times) == 2 for times in pairs) and in_turn == sorted(in_turn)


def has_times_twice(rows: list[StampedRow]) -> bool:
    """Whether most times come again, as where a translation follows in a block of its own."""
    starts = [times[0] for times, _ in rows if times]
    return len(set(starts)) <= 2 * len(starts) / 3


def is_ordered_by_its_times(rows: list[StampedRow], is_from_a_player: bool) -> bool:
    """Of text whose times look like LRC's."""
    if any(len(row.times) > 1 for row in rows):
        return not gives_starts_and_ends(rows)
    return (is_from_a_player or has_times_twice(rows)) and not starts_again(rows)


def read_stamped(rows: list[str], is_lrc: bool, is_from_a_player: bool) -> list[Line]:
    stamped = [split_stamps(row, STAMP, is_lrc) for row in rows]
    if is_lrc and is_ordered_by_its_times(stamped, is_from_a_player):
        return in_the_order_sung(stamped, most_letters=MOST_GROWTH * sum(len(row) + 1 for row in rows))
    return [row.line for row in stamped]


def read_sheet(text: str, is_lrc_file: bool, is_tag: bool) -> Sheet:
    """Only LRC is sorted, and the look of its times does not prove it. Lyrics without times stay as they are."""
    text = STAMPED_MARK.sub(r"\1", text)
    rows = [row.strip() for row in text.split("\n")]
    if any(CUE_TIMES.fullmatch(row) for row in rows):
        return Sheet(read_subtitles(rows), is_timed=True)
    if sum(1 for row in rows if LONE_STAMP.fullmatch(row)) > 1:
        return Sheet(read_transcript(rows), is_timed=True)

    has_header = bool(LRC_HEADER.fullmatch(rows[0])) and (is_lrc_file or rows[0].startswith(("[ar:", "[ti:", "[al:")))
    stamped = [row for row in rows if STAMP.match(row)]
    if stamped or has_header:
        headers = {
            header[1].lower(): row[header.end(1) + 1 : -1] for row in rows if (header := LRC_HEADER.fullmatch(row))
        }
        times_as_players_do = all(LRC_STAMP.match(row) for row in stamped) or any(map(ONLY_IN_LRC.match, stamped))
        is_lrc = is_lrc_file or has_header or times_as_players_do
        body = [row for row in rows if not LRC_HEADER.fullmatch(row)]
        is_from_a_player = is_lrc_file or has_header or is_tag
        return Sheet(read_stamped(body, is_lrc, is_from_a_player), bool(stamped), is_lrc, headers)

    worded = [row for row in rows if row and not row.startswith("[")]
    if len(worded) > 1 and all(BARE_STAMP.match(row) for row in worded):  # one line may be "3:00 in the morning"
        return Sheet([split_stamps(row, BARE_STAMP, is_lrc=False).line for row in rows], is_timed=True)
    return Sheet([Line(row) for row in text.split("\n")])


def going_back(lines: list[Line]) -> list[str]:
    """The sung lines whose time is earlier than that of the line before."""
    timed = [(line.seconds, line.words) for line in lines if line.is_sung and line.seconds is not None]
    return [words for (earlier, _), (later, words) in itertools.pairwise(timed) if later < earlier]


def timed_lines(lines: list[Line]) -> list[tuple[float, str]]:
    """Every line with a time, or none if most sung lines lack one or the times go back.

    A sung line without a time goes with the line before it. Empty lines and marks go with the next sung line.
    """
    sung = [line for line in lines if line.is_sung]
    stated = [line.seconds for line in sung if line.seconds is not None]
    if 2 * len(stated) <= len(sung) or going_back(lines):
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

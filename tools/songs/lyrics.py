"""Lyrics without what players and transcribers put around the words."""

import math
import re

TIME = r"\d{1,3}(?::\d\d){1,2}(?:[.,]\d{1,3})?"
SPAN = rf"({TIME})(?:\s*(?:-->|-|–)\s*{TIME})?"
STAMP = re.compile(rf"[\[(]{SPAN}[\])]")
BARE_STAMP = re.compile(rf"{SPAN}(?:\s+-)?(?:\s+|$)")
WORD_STAMP = re.compile(rf"[<\[]{TIME}[>\]]")
# Subtitles and copied transcripts give each time a line of its own, in SRT below a number.
STAMP_LINE = re.compile(rf"\AWEBVTT$|^(?:\d+\n)?{SPAN}$", re.MULTILINE)
LRC_KEYS = "ar|al|ti|au|by|re|ve|id|la|lang|language|lr|length|offset|tool|encoding|hash|sign|qq|total|kana|#"
LRC_HEADER = re.compile(rf"\[({LRC_KEYS}):.*\]", re.IGNORECASE)
LRC_LANGUAGE = re.compile(r"^\[(?:la|lang|language): *([a-z-]{2,12}) *\]$", re.IGNORECASE | re.MULTILINE)
TRANSCRIBER_HEADER = re.compile(r"#\s*Languages?\s*\n(.*?)\s*#\s*Lyrics?\b", re.IGNORECASE | re.DOTALL)


def split_language(text: str) -> tuple[str, str]:
    """The language that the official transcriber or an LRC header gives, if any, and the lyrics."""
    if header := TRANSCRIBER_HEADER.match(text):
        return header[1].strip(), text[header.end() :].strip()
    header = LRC_LANGUAGE.search(text)
    if header and STAMP.search(text):
        return header[1], text
    return "", text


def seconds_of(time: str) -> float:
    """Of mm:ss.xx or hh:mm:ss.xx. Without a point, the last of three parts is hundredths, as some players write."""
    parts = [float(part) for part in time.replace(",", ".").split(":")]
    if len(parts) == 3 and not re.search("[.,]", time):
        minutes, seconds, hundredths = parts
        return 60 * minutes + seconds + hundredths / 100
    return sum(part * 60**place for place, part in enumerate(reversed(parts)))


def split_stamps(line: str, stamp: re.Pattern[str]) -> tuple[list[float], str]:
    times = []
    while match := stamp.match(line):
        times.append(seconds_of(match[1]))
        line = line[match.end() :].lstrip()
    return times, " ".join(WORD_STAMP.sub("", line).split())


def without_stamps(text: str) -> str:
    """Stamped lines in the order sung, a line with several stamps once for each. Other lyrics stay as they are."""
    if len(STAMP_LINE.findall(text)) > 1:
        untimed = STAMP_LINE.sub("", text)
        text = "\n".join(line for line in untimed.split("\n") if line)
    lines = [line.strip() for line in text.split("\n") if not LRC_HEADER.fullmatch(line.strip())]
    worded = [line for line in lines if line and not line.startswith("[")]
    if text.startswith(("[ar:", "[ti:", "[al:")) or any(STAMP.match(line) for line in lines):
        stamp = STAMP
    elif len(worded) > 1 and all(BARE_STAMP.match(line) for line in worded):  # one line may be "3:00 in the morning"
        stamp = BARE_STAMP
    else:
        return text

    sung: list[tuple[float, list[str]]] = []
    waiting: list[str] = []  # lines without a stamp, such as [Chorus], go with the next one that has one
    for line in lines:
        times, words = split_stamps(line, stamp)
        waiting.append(words)
        if times:
            sung += [(time, waiting) for time in times]
            waiting = []
    sung.append((math.inf, waiting))
    sung.sort(key=lambda timed: timed[0])
    ordered = "\n".join(words for _, group in sung for words in group)
    return re.sub(r"\n{3,}", "\n\n", ordered).strip()

"""A song's description, as people write it and as generation words it for the text encoder."""

import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..data import has_trigger
from ..runtime import warn
from ..settings import MAX_REPEATS
from .languages import language_warning, read_language

INSTRUMENTAL = "[Instrumental]"
TAG_POSITIONS = ("prepend", "append", "replace")
NOTHING = ("", "n/a", "#n/a", "na", "none", "null", "nan", "unknown", "-")
# With the words that spreadsheets write in other languages.
YES = ("true", "yes", "y", "1", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "истина")
NO = ("false", "no", "n", "0", "falsch", "faux", "falso", "onwaar", "ложь")
NO_LYRICS = (*NO, "instrumental", "inst", "no lyrics", "no vocals", "no words")
LONGEST_META = 100
# The wheel of keys that DJ software numbers from 1 to 12.
CAMELOT = {"minor": "Ab Eb Bb F C G D A E B F# C#", "major": "B F# Db Ab Eb Bb F C G D A E"}


@dataclass(frozen=True)
class SongText:
    caption: str = ""
    lyrics: str = INSTRUMENTAL
    bpm: int | None = None
    keyscale: str = ""
    timesignature: str = ""
    language: str = "unknown"
    genre: str = ""
    custom_tag: str = ""
    tag_position: str = "prepend"

    def final_caption(self) -> str:
        caption = self.caption
        tag = self.custom_tag
        if tag and (not caption or self.tag_position == "replace"):
            return tag
        if not tag or has_trigger(caption, tag):
            return caption
        return f"{caption}, {tag}" if self.tag_position == "append" else f"{tag}, {caption}"

    def caption_prompt(self, seconds: int, hinted: bool = False) -> str:
        task = "Generate audio semantic tokens" if hinted else "Fill the audio semantic mask"
        return (
            f"# Instruction\n{task} based on the given conditions:\n\n"
            f"# Caption\n{self.final_caption()}\n\n"
            f"# Metas\n- bpm: {self.bpm or 'N/A'}\n- timesignature: {self.timesignature or 'N/A'}\n"
            f"- keyscale: {self.keyscale or 'N/A'}\n- duration: {seconds} seconds\n<|endoftext|>\n"
        )

    def lyric_prompt(self) -> str:
        return f"# Languages\n{self.language}\n\n# Lyric\n{self.lyrics}<|endoftext|>"


TEXT_FIELDS = [field.name for field in dataclasses.fields(SongText)]


def read_bpm(text: str) -> int | None:
    match = re.fullmatch(r"(\d{1,3}(?:[.,]\d+)?(?:e\+?0?[0-2])?)\s*(?:bpm)?", text.lower())
    if not match:
        raise ValueError("write one number, such as 120")
    return math.floor(float(match[1].replace(",", ".")) + 0.5) or None


def numbered_key(number: int, letter: str) -> str:
    """Camelot's 8A and 8B are Open Key's 1m and 1d."""
    mode = "minor" if letter in "am" else "major"
    camelot_number = number if letter in "ab" else number + 7
    return f"{CAMELOT[mode].split()[(camelot_number - 1) % 12]} {mode}"


def read_key(text: str) -> str:
    text = text.replace("♯", "#").replace("♭", "b")
    if match := re.fullmatch(r"0?(1[0-2]|[1-9])([abmd])", text.lower()):
        return numbered_key(int(match[1]), match[2])
    match = re.fullmatch(r"([a-g])[ -]?(#|b|sharp|flat)?[ _-]*(major|minor|maj|min|m)?", text, re.IGNORECASE)
    if not match:
        raise ValueError("write it like C# major or A minor")
    note, accidental, mode = match.groups("")
    sign = {"": "", "#": "#", "sharp": "#", "b": "b", "flat": "b"}[accidental.lower()]
    is_minor = mode.lower().startswith("min") or mode == "m" or (mode == "M" and note.islower())
    return f"{note.upper()}{sign} {'minor' if is_minor else 'major'}"


def read_time_signature(text: str) -> str:
    match = re.fullmatch(r"([2346])(?:[.,]0+|\s*/\s*[248])?", text)
    if not match:
        raise ValueError("the model knows 2, 3, 4 and 6, also written like 4/4")
    return match[1]


def read_choice(choices: tuple[str, ...], text: str) -> str:
    if text.lower() not in choices:
        raise ValueError(f"the choices are {', '.join(choices)}")
    return text.lower()


def read_repeat(text: str) -> int:
    match = re.fullmatch(r"(\d+)(?:[.,]0{1,2})?", text)
    if not match or not 1 <= int(match[1]) <= MAX_REPEATS:
        raise ValueError(f"write a whole number from 1 to {MAX_REPEATS}")
    return int(match[1])


def read_yes_or_no(text: str) -> bool:
    if text.lower() not in YES + NO:
        raise ValueError("write true or false")
    return text.lower() in YES


READERS: dict[str, Callable[[str], Any]] = {
    "bpm": read_bpm,
    "keyscale": read_key,
    "timesignature": read_time_signature,
    "language": read_language,
    "tag_position": functools.partial(read_choice, TAG_POSITIONS),
    "prompt_override": functools.partial(read_choice, ("caption", "genre")),
    "repeat": read_repeat,
    "is_instrumental": read_yes_or_no,
}


def read_value(name: str, given: object) -> Any:
    """None where it says nothing. A ValueError says how to write a value that is not understood."""
    text = "" if given is None else str(given).strip()
    if name == "custom_tag":  # any word may be a trigger
        return text or None
    plain = " ".join(unicodedata.normalize("NFKC", text).split())
    if plain.lower() in NOTHING:
        return None
    if name == "lyrics" and not any(map(str.isalnum, plain)):
        return None
    uncommented = plain if "\n" in text else plain.partition(" #")[0]
    if name == "lyrics" and uncommented.lower().strip("[]() ♪♫*\"'") in NO_LYRICS:
        return INSTRUMENTAL
    if name == "lyrics" and plain.lower() in YES:
        raise ValueError("write the words that are sung")
    if name not in READERS:
        return text
    if len(plain) > LONGEST_META:
        raise ValueError("it is far too long")
    return READERS[name](plain)


def read_values(fields: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The values, and a line for each that could not be understood and was left out."""
    values = {}
    doubts = []
    for name, given in fields.items():
        try:
            value = read_value(name, given)
        except ValueError as error:
            doubts.append(f"{name} {str(given).strip()[:60]!r} is not understood; {error}")
            continue
        if value is not None:
            values[name] = value
    return values, doubts


def song_text(fields: dict[str, Any]) -> tuple[SongText, list[str]]:
    """The description, and a line for each value that could not be understood and was left out."""
    values, doubts = read_values({name: fields.get(name) for name in TEXT_FIELDS})
    text = SongText(**values)
    if warning := language_warning(text.language):
        warn(warning)
    return text, doubts

"""A song's description, as people write it and as generation words it for the text encoder."""

import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...data import has_trigger

INSTRUMENTAL = "[Instrumental]"
TAG_POSITIONS = ("prepend", "append", "replace")
NOTHING = ("", "n/a", "na", "none", "null", "nan", "unknown", "-")
LANGUAGES = {"english": "en", "chinese": "zh", "japanese": "ja", "korean": "ko", "spanish": "es", "german": "de"}
LANGUAGES |= {"french": "fr", "portuguese": "pt", "italian": "it", "russian": "ru", "instrumental": "unknown"}
CAMELOT = {"a": "Ab Eb Bb F C G D A E B F# C#", "b": "B F# Db Ab Eb Bb F C G D A E"}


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
        caption, tag = self.caption, self.custom_tag
        if tag and (not caption or self.tag_position == "replace"):
            return tag
        if not tag or has_trigger(caption, tag):
            return caption
        return f"{caption}, {tag}" if self.tag_position == "append" else f"{tag}, {caption}"

    def caption_prompt(self, seconds: int) -> str:
        return (
            "# Instruction\nFill the audio semantic mask based on the given conditions:\n\n"
            f"# Caption\n{self.final_caption()}\n\n"
            f"# Metas\n- bpm: {self.bpm or 'N/A'}\n- timesignature: {self.timesignature or 'N/A'}\n"
            f"- keyscale: {self.keyscale or 'N/A'}\n- duration: {seconds} seconds\n<|endoftext|>\n"
        )

    def lyric_prompt(self) -> str:
        return f"# Languages\n{self.language}\n\n# Lyric\n{self.lyrics}<|endoftext|>"


def read_bpm(text: str) -> int | None:
    match = re.fullmatch(r"(\d{1,3}(?:[.,]\d+)?(?:e\+?0?[0-2])?)\s*(?:bpm)?", text.lower())
    if not match:
        raise ValueError("write one number, such as 120")
    return math.floor(float(match[1].replace(",", ".")) + 0.5) or None


def read_key(text: str) -> str:
    text = text.replace("♯", "#").replace("♭", "b")
    if match := re.fullmatch(r"0?(1[0-2]|[1-9])([ab])", text.lower()):  # as DJ software writes keys
        return f"{CAMELOT[match[2]].split()[int(match[1]) - 1]} {'minor' if match[2] == 'a' else 'major'}"
    match = re.fullmatch(r"([a-g])[ -]?(#|b|sharp|flat)?[ _-]*(major|minor|maj|min|m)?", text, re.IGNORECASE)
    if not match:
        raise ValueError("write it like C# major or A minor")
    accidental = {"": "", "#": "#", "sharp": "#"}.get((match[2] or "").lower(), "b")
    mode = match[3] or ""
    is_minor = mode.lower().startswith("min") or mode == "m" or (mode == "M" and not match[1].isupper())
    return f"{match[1].upper()}{accidental} {'minor' if is_minor else 'major'}"


def read_time_signature(text: str) -> str:
    match = re.fullmatch(r"([2346])(?:[.,]0+|\s*/\s*[248])?", text)
    if not match:
        raise ValueError("the model knows 2, 3, 4 and 6, also written like 4/4")
    return match[1]


def read_language(text: str) -> str:
    match = re.fullmatch(r"([a-z]{2,3})(?:[-_][a-z]{2,4})?", text.lower())
    if not match and text.lower() not in LANGUAGES:
        raise ValueError("write a short code, such as en or ja")
    return match[1] if match else LANGUAGES[text.lower()]


def read_tag_position(text: str) -> str:
    if text.lower() not in TAG_POSITIONS:
        raise ValueError(f"the choices are {', '.join(TAG_POSITIONS)}")
    return text.lower()


READERS: dict[str, Callable[[str], Any]] = {
    "bpm": read_bpm,
    "keyscale": read_key,
    "timesignature": read_time_signature,
    "language": read_language,
    "tag_position": read_tag_position,
}


def song_text(fields: dict[str, Any]) -> tuple[SongText, list[str]]:
    """The description, and a line for each value that could not be understood and was left out."""
    given = {name: "" if value is None else str(value).strip() for name, value in fields.items()}
    values: dict[str, Any] = {
        name: given[name] for name in ("caption", "lyrics", "genre", "custom_tag") if given.get(name)
    }
    doubts = []
    for name, reader in READERS.items():
        if given.get(name, "").lower() not in NOTHING:
            try:
                values[name] = reader(" ".join(unicodedata.normalize("NFKC", given[name]).split()))
            except ValueError as error:
                doubts.append(f"{name} {given[name][:60]!r} is not understood; {error}")
    return SongText(**values), doubts

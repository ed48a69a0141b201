"""What to generate: a prompt, the file of them that `--sample-prompts` names, and their encoding."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ...data import MAX_FRAMES
from ...decoder import FRAMES_PER_SECOND
from ...runtime import InputError, inline, read_text, suggestion, warn
from ...settings import parse_number
from ..encoders.conditioning import Conditioner
from ..encoders.encoder import context_for
from ..song_text import SongText, song_text
from ..songs.typed_text import plain_text
from .sampler import Inputs, seeded_noise

DEFAULT_SECONDS = 30
DEFAULT_SEED = 42
SECONDS_LIMITS = {"least": 1, "most": MAX_FRAMES // FRAMES_PER_SECOND}
SEED_LIMITS = {"least": 0, "most": 2**63 - 1}
# Each key that a file may use, with the field that it sets.
KEYS = {
    "caption": "caption",
    "prompt": "caption",
    "lyrics": "lyrics",
    "seed": "seed",
    "duration": "duration",
    "bpm": "bpm",
    "tempo": "bpm",
    "keyscale": "keyscale",
    "key": "keyscale",
    "timesignature": "timesignature",
    "signature": "timesignature",
    "language": "language",
}
KEYED_LINE = re.compile(r"(?P<key>\w[\w -]{0,40}?) ?[:=：] ?(?P<value>.*)")
KEY_AFTER_TEXT = re.compile(rf"[\s,;|]({'|'.join(KEYS)}) ?[:=：]", re.IGNORECASE)
SKIPPED_LINE = re.compile(r"#.*|[-=_*]{3,}|```\w*")  # a comment, a rule, or the fence of a pasted block
Fields = dict[str, list[str]]  # the lines of each field of a prompt


@dataclass(frozen=True)
class Prompt:
    text: SongText
    seed: int
    frames: int

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Prompt":
        """fields: under the names of `sample`'s flags. The message of an error begins with the field's name."""
        text, doubts = song_text(fields)
        if doubts:
            raise InputError(doubts[0])
        seed = fields.get("seed", DEFAULT_SEED)
        seconds = fields.get("duration", DEFAULT_SECONDS)
        seed = parse_number(seed, int, f"seed cannot be {seed!r}", **SEED_LIMITS)
        seconds = parse_number(seconds, float, f"duration, in seconds, cannot be {seconds!r}", **SECONDS_LIMITS)
        return cls(text, int(seed), round(seconds * FRAMES_PER_SECOND))

    @property
    def seconds(self) -> int:
        return self.frames // FRAMES_PER_SECOND

    def mention_missing(self, trigger: object) -> None:
        """A mix has several triggers, between commas. Each may stand anywhere, but not inside another word."""
        for word in map(str.strip, str(trigger or "").split(",")):
            if word and not re.search(rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])", self.text.caption):
                warn(
                    f'the caption "{inline(self.text.caption)}" lacks the trigger word "{inline(word)}", '
                    "so the style may be faint; add it"
                )


def plain_inputs(prompt: Prompt, silence: Tensor, condition: Tensor) -> Inputs:
    return Inputs(seeded_noise(prompt.frames, prompt.seed), context_for(silence, prompt.frames), condition)


def encode_prompts(prompts: list[Prompt], conditioner: Conditioner) -> list[Inputs]:
    """No encoder stays in memory."""
    texts = []
    for number, prompt in enumerate(prompts, 1):
        name = f"prompt {number}" if len(prompts) > 1 else "the prompt"
        texts.append((conditioner.fitted(prompt.text, prompt.seconds, name), prompt.seconds, False))
    return [
        plain_inputs(prompt, conditioner.silence, condition)
        for prompt, condition in zip(prompts, conditioner.conditions(texts), strict=True)
    ]


def read_prompts(path: Path) -> list[Prompt]:
    """A caption a line, or `key: value` lines in which each `caption:` begins a prompt."""
    if path.suffix.lower() not in ("", ".txt"):
        raise InputError(f"{inline(path)} is not a .txt file; write the prompts as plain text, a caption a line")
    # Pasted text brings no-break spaces, which the tokenizer would take for other words.
    lines = [" ".join(line.split()) for line in plain_text(read_text(path), path).split("\n")]
    is_keyed = any(field_of(line) for line in lines)
    fields_by_line = keyed_fields(lines, path) if is_keyed else bare_captions(lines, path)
    prompts = []
    for number, fields in fields_by_line.items():
        where = f"{inline(path)}, the prompt at line {number}"
        given = {name: "\n".join(value) for name, value in fields.items() if any(value)}
        if "caption" not in given:
            raise InputError(f"{where}: it has no caption; write one after `caption:`")
        try:
            prompts.append(Prompt.of(given))
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
    if not prompts:
        raise InputError(f"{inline(path)} holds no prompt; write a caption a line")
    return prompts


def key_of(line: str) -> str:
    """What stands before the colon, in one spelling. It is empty if the line has no such form."""
    match = KEYED_LINE.match(line)
    return re.sub(r"[ _-]", "", match["key"].lower()) if match else ""


def field_of(line: str) -> str | None:
    return KEYS.get(key_of(line))


def mention_key_in_text(line: str, field: str, where: str) -> None:
    """For a line that is taken as text. Lyrics and captions may hold colons too, so it is kept."""
    match = KEYED_LINE.match(line)
    if match and not field_of(line):
        looks_mistyped = difflib.get_close_matches(key_of(line), KEYS, cutoff=0.65)
        if looks_mistyped or re.fullmatch(r"[\d.,/-]+", match["value"]):
            advice = f"if {match['key']!r} is meant as a key, {suggestion(key_of(line), KEYS)}"
            warn(f"{where}: {line[:60]!r} is read as part of the {field}; {advice}")
            return
    if later := KEY_AFTER_TEXT.search(match["value"] if match else line):
        warn(f"{where}: {later[0][1:]!r} is read as part of the {field}; a key needs a line of its own")


def bare_captions(lines: list[str], path: Path) -> dict[int, Fields]:
    """Each prompt's fields, by the number of its line."""
    prompts = {}
    for number, line in enumerate(lines, 1):
        if not line or SKIPPED_LINE.fullmatch(line):
            continue
        # Other trainers take options such as `--d 7` after the caption. Here they would become part of it.
        if re.search(r"\s--[a-z]+\s", line):
            raise InputError(
                f"{inline(path)}, line {number}: options with -- are not read; "
                "begin the line with `caption:`, and put a line such as `seed: 7` below it"
            )
        mention_key_in_text(line, "caption", f"{inline(path)}, line {number}")
        prompts[number] = {"caption": [line]}
    return prompts


def keyed_fields(lines: list[str], path: Path) -> dict[int, Fields]:
    """Each prompt's fields, by the number of its first line. Lyrics go on until the next key."""
    prompts: dict[int, Fields] = {}
    fields: Fields = {}
    in_lyrics = False
    for number, line in enumerate(lines, 1):
        where = f"{inline(path)}, line {number}"
        match = KEYED_LINE.match(line)
        field = field_of(line)
        if match and field:
            if field == "caption":
                fields = {}
                prompts[number] = fields
            if not prompts:
                raise InputError(f"{where}: {field} belongs to no prompt; begin each prompt with `caption:`")
            if field in fields:
                raise InputError(f"{where}: this prompt already has {field}; begin each prompt with `caption:`")
            if field in ("caption", "lyrics"):
                mention_key_in_text(line, field, where)
            fields[field] = [match["value"]]
            in_lyrics = field == "lyrics"
        elif SKIPPED_LINE.fullmatch(line):
            continue
        elif in_lyrics:
            mention_key_in_text(line, "lyrics", where)
            fields["lyrics"].append(line)
        elif match:
            raise InputError(f"{where}: {match['key']!r} is no key; {suggestion(match['key'].lower(), KEYS)}")
        elif line:
            raise InputError(
                f"{where}: {line[:40]!r} has no key; put `caption:` or `lyrics:` before it, or # to make it a comment"
            )
    return prompts

"""ID3's frame of synchronised lyrics, SYLT, which FFmpeg passes over."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

CODECS = ("latin-1", "utf-16", "utf-16-be", "utf-8")
MILLISECONDS = 2  # the other unit is MPEG frames
SUNG_CONTENT = (0, 1, 2)  # other, lyrics, transcription; the rest are chords, events and the like
SEVERAL_WORDS = re.compile(r"\s|[ぁ-鿿]{4}")  # Chinese and Japanese have no spaces


def seven_bit_number(content: bytes) -> int:
    return sum(byte << 7 * place for place, byte in enumerate(reversed(content)))


def resynchronised(content: bytes) -> bytes:
    """A tag may put a zero after each 0xFF, so that no player takes it for audio."""
    return content.replace(b"\xff\0", b"\xff")


def seek_tag(file: BinaryIO) -> None:
    """WAV and AIFF keep the tag in a chunk. Other files start with it."""
    kind = file.read(12)[:4]
    if kind not in (b"RIFF", b"FORM"):
        file.seek(0)
        return
    order: Literal["little", "big"] = "little" if kind == b"RIFF" else "big"
    while (chunk := file.read(8)) and chunk[:4].lower() != b"id3 ":
        size = int.from_bytes(chunk[4:], order)
        file.seek(size + size % 2, os.SEEK_CUR if size else os.SEEK_END)


def synced_frames(path: Path) -> Iterator[bytes]:
    """The content of each SYLT frame, in versions 2.2 to 2.4. A compressed or encrypted one is empty."""
    with path.open("rb") as file:
        seek_tag(file)
        header = file.read(10)
        if len(header) < 10 or not header.startswith(b"ID3"):
            return
        tag = file.read(seven_bit_number(header[6:]))
    version = header[3]
    is_unsynchronised = header[5] & 0x80
    if is_unsynchronised and version < 4:
        tag = resynchronised(tag)
    size_of = seven_bit_number if version >= 4 else int.from_bytes
    start = 0
    if header[5] & 0x40:  # an extended header, whose size counts itself from 2.4 on
        start = size_of(tag[:4]) + (4 if version < 4 else 0)
    width, header_bytes = (3, 6) if version == 2 else (4, 10)
    while start + header_bytes < len(tag) and tag[start]:
        name = tag[start : start + width]
        end = start + header_bytes + size_of(tag[start + width : start + 2 * width])
        if name in (b"SYLT", b"SLT"):
            content = tag[start + header_bytes : end]
            flags = tag[start + 9] if version > 2 else 0
            if version >= 4 and (is_unsynchronised or flags & 0x02):
                content = resynchronised(content)
            if version >= 4 and flags & 0x01:  # its length comes first
                content = content[4:]
            yield b"" if flags & 0xEC else content
        start = end


def timed_texts(frame: bytes) -> list[tuple[int, str]]:
    """After six bytes and a description, texts that end in a zero take turns with times of four bytes."""
    codec = CODECS[frame[0]]
    text = rb"((?:..)*?)\0\0" if codec.startswith("utf-16") else rb"(.*?)\0"
    description = re.compile(text, re.DOTALL).match(frame, 6)
    if not description:
        raise ValueError("the frame is cut off")
    piece = re.compile(text + rb"(....)", re.DOTALL)
    texts = []
    start = description.end()
    while match := piece.match(frame, start):
        texts.append((int.from_bytes(match[2]), match[1].decode(codec)))
        start = match.end()
    if frame[start:].strip(b"\0"):
        raise ValueError("the frame is cut off")
    return texts


def are_syllables(texts: list[str]) -> bool:
    """Karaoke files time each syllable, with the spaces and line breaks around it. Others time whole lines."""
    worded = [text.strip() for text in texts if text.strip()]
    whole_lines = [words for words in worded if SEVERAL_WORDS.search(words)]
    return 2 * len(whole_lines) < len(worded) and any(text != text.strip() for text in texts[1:-1])


def lyrics_in(frame: bytes) -> str:
    """As LRC, or empty if the frame holds something else. A damaged frame raises a ValueError."""
    if len(frame) < 6 or frame[0] >= len(CODECS):
        raise ValueError("the frame has no header")
    if frame[5] not in SUNG_CONTENT:
        return ""
    texts = timed_texts(frame)
    marks_lines = are_syllables([text for _, text in texts])
    lines: list[str] = []
    is_new_line = True
    for milliseconds, text in texts:
        if is_new_line or text.startswith(("\r", "\n")):
            minutes, seconds = divmod(milliseconds / 1000, 60)
            lines.append(f"\n[{min(minutes, 999):02.0f}:{seconds:06.3f}]" if frame[4] == MILLISECONDS else "\n")
        lines.append(text.strip("\r\n"))
        is_new_line = not marks_lines or text.endswith(("\r", "\n"))
    return "".join(lines).strip()

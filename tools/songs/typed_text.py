"""Text and JSON files as people save them."""

import json
import locale
import sys
from pathlib import Path
from typing import Any

from ...settings import InputError, inline, read_text, warn

# What Excel and older editors write, without saying so in the file.
USUAL_CODE_PAGE = locale.getencoding() if sys.platform == "win32" else "cp1252"


def read_in_code_page(path: Path, code_page: str | None) -> str:
    try:
        text = path.read_text(encoding=code_page or USUAL_CODE_PAGE)
    except UnicodeError as error:
        raise InputError(
            f"{inline(path)} is neither UTF-8 nor {code_page or USUAL_CODE_PAGE} text; save it as UTF-8, or name its "
            "code page with --encoding (cp1251 for Cyrillic, cp932 for Japanese, gbk for Chinese)"
        ) from error
    if not code_page:
        example = " ".join(word for word in text.split() if not word.isascii())[:40]
        remedy = f"if {example!r} looks wrong, give --encoding"
        warn(f"{inline(path)} is not UTF-8 and was read as {USUAL_CODE_PAGE}; {remedy}")
    return text


def plain_text(text: str, path: Path) -> str:
    """Refuses what only has the name of a text file."""
    if text.lstrip().startswith("{\\rtf"):
        raise InputError(
            f"{inline(path)} is rich text (RTF); save it as plain text (in TextEdit: Format, Make Plain Text)"
        )
    if "\0" in text.rstrip("\0"):
        raise InputError(f"{inline(path)} is not plain text, or is damaged; save it as UTF-8 text")
    return text.rstrip("\0")


def read_typed(path: Path, code_page: str | None) -> str:
    """Any Unicode form, or else the code page."""
    try:
        text = read_text(path)  # this also refuses a file that is over the limit
    except InputError as error:
        if not isinstance(error.__cause__, UnicodeDecodeError):
            raise
        text = read_in_code_page(path, code_page)
    return plain_text(text, path)


def parsed_json(text: str, where: str) -> Any:
    try:
        return json.loads(text, strict=False) if text.strip() else {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON ({error}); correct it") from error


def read_typed_json(path: Path, code_page: str | None) -> Any:
    return parsed_json(read_typed(path, code_page), inline(path))


def read_json_lines(path: Path, code_page: str | None) -> dict[int, dict[str, Any]]:
    """Each line's object, by the line's number."""
    objects = {}
    for number, line in enumerate(read_typed(path, code_page).split("\n"), 1):
        where = f"{inline(path)}, line {number},"
        content = parsed_json(line, where)
        if not isinstance(content, dict):
            raise InputError(f"{where} should hold one JSON object, in curly brackets; correct it")
        if content:
            objects[number] = content
    return objects

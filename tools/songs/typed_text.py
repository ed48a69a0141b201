"""Text and JSON files as people save them."""

import json
from pathlib import Path
from typing import Any

from ...runtime import InputError, inline, read_text

ENCODING_REMEDY = (
    "save it as UTF-8, or name its code page with --encoding (cp1252 for Western European text, cp1250 for Central "
    "European, cp1251 for Cyrillic, gbk for Chinese, cp932 for Japanese)"
)


class NotUnicodeError(InputError):
    """Its bytes do not say which code page they are in, and a wrong guess would be learned."""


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
    """Any Unicode form, or else the code page that the user named."""
    try:
        text = read_text(path)  # this also refuses a file that is over the limit
    except InputError as error:
        if not isinstance(error.__cause__, UnicodeDecodeError):
            raise
        try:
            text = path.read_text(encoding=code_page or "utf-8")
        except UnicodeError:
            raise NotUnicodeError(f"{inline(path)} is not {code_page or 'Unicode'} text; {ENCODING_REMEDY}") from error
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

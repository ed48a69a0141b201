"""Text and JSON files as people save them."""

import importlib.util
import json
import locale
import sys
from pathlib import Path
from typing import Any

from ...console import InputError, inline, warn
from ...files import read_text

WESTERN = "cp1252"
# What Excel and older editors write, without saying so in the file.
USUAL_CODE_PAGE = locale.getencoding() if sys.platform == "win32" else WESTERN


def is_another_script(path: Path) -> bool:
    # The detector has no wheels for Python 3.14 on Windows and macOS. There the warning has to do.
    if not importlib.util.find_spec("chardetng_py"):
        return False
    from chardetng_py import detect

    # The detector takes what to expect as a country's domain. Without one, "naïve" is Baltic.
    return detect(path.read_bytes(), tld=b"fr") != "windows-1252"


def read_typed(path: Path, code_page: str | None) -> str:
    """Any Unicode form, or else the code page."""
    try:
        return read_text(path)
    except InputError as error:
        if not isinstance(error.__cause__, UnicodeDecodeError):
            raise
    unknown = InputError(
        f"{inline(path)} is neither UTF-8 nor {code_page or USUAL_CODE_PAGE} text; save it as UTF-8, or name its "
        "code page with --encoding (cp1251 for Cyrillic, cp932 for Japanese, gbk for Chinese)"
    )
    try:
        text = path.read_text(encoding=code_page or USUAL_CODE_PAGE)
    except UnicodeError as error:
        raise unknown from error
    if code_page:
        return text
    # Nearly any bytes decode as Western text, so that alone shows nothing.
    if "\0" in text or (USUAL_CODE_PAGE == WESTERN and is_another_script(path)):
        raise unknown
    example = " ".join(word for word in text.split() if not word.isascii())[:40]
    warn(f"{inline(path)} is not UTF-8 and was read as {USUAL_CODE_PAGE}; if {example!r} looks wrong, give --encoding")
    return text


def read_typed_json(path: Path, code_page: str | None) -> Any:
    text = read_typed(path, code_page)
    try:
        return json.loads(text, strict=False) if text.strip() else {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{inline(path)} is not valid JSON ({error}); correct it") from error

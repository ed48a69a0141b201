"""Text and JSON files as people save them."""

import codecs
import json
import locale
import math
import re
import sys
from pathlib import Path
from typing import Any

from ...console import InputError, inline, warn
from ...options import require_extra

# What Excel and older editors write, without saying so in the file.
USUAL_CODE_PAGE = locale.getencoding() if sys.platform == "win32" else "cp1252"
GARBLED = 1.0  # on charset-normalizer's scale, where "Hyvää päivää, yö" scores 0.77


def read_typed(path: Path, code_page: str | None) -> str:
    """Any Unicode form, or else the code page."""
    require_extra("audio", ["charset_normalizer"], "Reading a song's text")
    from charset_normalizer import from_bytes

    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{inline(path)} cannot be read ({error.strerror}); check it and its permissions") from error
    # Left to choose freely, the library misreads short texts: Excel's "café" becomes UTF-16.
    candidates = [json.detect_encoding(data), codecs.lookup(code_page or USUAL_CODE_PAGE).name]
    readings = from_bytes(data, cp_isolation=[name.removesuffix("-sig") for name in candidates], threshold=math.inf)
    reading = max(readings, key=lambda one: one.encoding.startswith("utf"), default=None)

    is_assumed = reading is not None and not reading.encoding.startswith("utf") and not (code_page or data.isascii())
    if reading is None or (is_assumed and reading.chaos >= GARBLED):
        raise InputError(
            f"{inline(path)} is neither UTF-8 nor {code_page or USUAL_CODE_PAGE} text; save it as UTF-8, or name its "
            "code page with --encoding (cp1251 for Cyrillic, cp932 for Japanese, gbk for Chinese)"
        )
    text = re.sub(r"\r\n?", "\n", str(reading))
    if is_assumed:
        example = " ".join(word for word in text.split() if not word.isascii())[:40]
        warn(
            f"{inline(path)} is not UTF-8 and was read as {USUAL_CODE_PAGE}; "
            f"if {example!r} looks wrong, give --encoding"
        )
    return text


def read_typed_json(path: Path, code_page: str | None) -> Any:
    text = read_typed(path, code_page)
    try:
        return json.loads(text, strict=False) if text.strip() else {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{inline(path)} is not valid JSON ({error}); correct it") from error

"""Describes a tensor folder, an adapter or a run."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..data import Song
from ..runtime import InputError, inline, say, user_path
from ..settings import INFO_FILE, without
from .adapters.facts import describe_adapter
from .adapters.foreign import PEFT_PICKLE
from .answer import answer_for, as_text
from .arguments import command_parser
from .history import History
from .report.facts import IN_THE_ANSWER, describe_run
from .songs.facts import TensorFacts


def holds_an_adapter(path: Path) -> bool:
    patterns = [inner + name for inner in ("", "adapter/", "final/") for name in ("*.safetensors", PEFT_PICKLE)]
    return path.is_file() or any(any(path.glob(pattern)) for pattern in patterns)


def hints_in(songs: list[Song]) -> dict[str, list[str]]:
    return {
        "songs_with_hints": [song.name for song in songs if song.has_hints],
        "songs_without_hints": [song.name for song in songs if not song.has_hints],
    }


def describe(path: Path) -> tuple[dict[str, Any], list[str]]:
    """The facts, and the tables that show a tensor folder's songs."""
    if (path / INFO_FILE).is_file():
        return describe_run(path), []
    if not path.exists():
        raise InputError(f"{path} does not exist; name a tensor folder, an adapter or a run")
    if path.suffix.lower() == ".pt" and path.is_file():
        raise InputError(f"{path} is a single tensor file; name its folder")
    if holds_an_adapter(path):
        return describe_adapter(path), []
    tensors = TensorFacts(path)
    return tensors.as_dict() | hints_in(tensors.songs), tensors.tables()


def shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(shown, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}"
    return "none" if value is None else inline(value)


def lines_of(facts: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in facts.items():
        label = f"{indent}{inline(key).replace('_', ' ')}:"
        if isinstance(value, dict):
            yield label
            yield from lines_of(value, indent + "  ")
        elif key in ("warnings", "problems") and value:
            yield "\n  ".join([label, *map(inline, value)])
        elif key == "mix" and isinstance(value, list):
            yield from lines_of({key: dict(enumerate(value, 1))}, indent)
        else:
            yield f"{label} {shown(value)}"


def main(arguments: list[str]) -> int:
    parser = command_parser("inspect", __doc__)
    parser.add_argument("path", type=user_path)
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    facts, tables = describe(options.path)
    if options.json:
        sys.stdout.write(json.dumps(facts, indent=2) + "\n")
        return 0
    if facts.get("kind") == "run":
        say(as_text(answer_for(History.read(options.path)), options.path) + "\n")
        facts = without(facts, IN_THE_ANSWER)
    if tables:
        del facts["songs"]
        if not (facts["songs_with_hints"] and facts["songs_without_hints"]):
            del facts["songs_without_hints"]
            facts["songs_with_hints"] = "all" if facts["songs_with_hints"] else "none; `prepare --hints` adds them"
    say("\n".join([*tables, *lines_of(facts)]))
    return 0

"""Describes a tensor folder, an adapter or a run."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..console import InputError, say
from ..run_folder import INFO_FILE
from .adapters.facts import describe_adapter
from .arguments import command_parser, user_path
from .report.facts import describe_run
from .songs.facts import describe_tensors


def describe(path: Path) -> dict[str, Any]:
    if (path / INFO_FILE).is_file():
        return describe_run(path)
    if not path.exists():
        raise InputError(f"{path} does not exist; name a tensor folder, an adapter or a run")
    if path.suffix.lower() == ".pt" and path.is_file():
        raise InputError(f"{path} is a single tensor file; name its folder")
    is_adapter = path.is_file() or any(any(path.glob(f"{inner}*.safetensors")) for inner in ("", "adapter/", "final/"))
    return describe_adapter(path) if is_adapter else describe_tensors(path)


def shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(shown, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def lines_of(facts: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in facts.items():
        label = f"{indent}{str(key).replace('_', ' ')}:"
        if isinstance(value, dict):
            yield label
            yield from lines_of(value, indent + "  ")
        elif key == "songs" and isinstance(value, list):
            yield f"{label}\n  seconds  padded frames  condition rows  padded rows  name: caption"
            row = "{seconds:9.1f}{padded_frames:15}{condition_rows:16}{padded_rows:13}  {name}: {caption}"
            yield from (row.format(**song) for song in value)
        elif key in ("warnings", "problems") and value:
            yield "\n  ".join([label, *value])
        else:
            yield f"{label} {shown(value)}"


def main(arguments: list[str]) -> int:
    parser = command_parser("inspect", __doc__)
    parser.add_argument("path", type=user_path)
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    facts = describe(options.path)
    if options.json:
        sys.stdout.write(json.dumps(facts, indent=2) + "\n")
    else:
        say("\n".join(lines_of(facts)))
    return 0

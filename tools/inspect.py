"""Describes a tensor folder, an adapter or a run."""

import contextlib
import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, mode
from typing import Any

from ..adapter_files import find_adapter, read_adapter
from ..checkpoint import INFO_FILE, checkpoints_in, read_checkpoint, step_of
from ..decoder import FRAMES_PER_SECOND
from ..messages import InputError, say
from ..songs import check_songs, doubts_about, song_paths
from .adapter_facts import base_size, change_by_layer, loader_verdicts, root_mean_change
from .arguments import command_parser, user_path
from .history import History


def describe_tensors(folder: Path) -> dict[str, Any]:
    with contextlib.redirect_stderr(io.StringIO()) as told:
        paths = song_paths(folder)
    songs, problems = check_songs(paths, None)
    usual_width = mode(song.condition_width for song in songs) if songs else None
    for song in songs:
        if song.condition_width != usual_width:
            problems.append(f"{song.name}: its condition is {song.condition_width} wide, the others' {usual_width}")
    warnings = [line.removeprefix("warning: ") for line in told.getvalue().splitlines()] + doubts_about(songs, None)
    warnings += [f"{song.name} has no stored caption" for song in songs if not song.caption]
    return {
        "kind": "tensors",
        "song_count": len(songs),
        "minutes": sum(song.frames for song in songs) / FRAMES_PER_SECOND / 60,
        "condition_width": usual_width,
        "made_by": sorted({song.family or "not recorded" for song in songs}),
        "songs": [
            {
                "name": song.name,
                "seconds": song.frames / FRAMES_PER_SECOND,
                "frames": song.frames,
                "padded_frames": song.masked_frames,
                "condition_rows": song.rows,
                "padded_rows": song.masked_rows,
                "caption": song.caption,
            }
            for song in songs
        ],
        "warnings": warnings,
        "problems": problems,
    }


def describe_adapter(path: Path) -> dict[str, Any]:
    file = find_adapter(path)
    adapter = read_adapter(file)
    return {
        "kind": "adapter",
        "file": str(file),
        **adapter.shape,
        "base_size": base_size(adapter),
        "modules": len(adapter.modules),
        "targets": sorted({name.rpartition(".")[2] for name in adapter.modules}),
        "parameters": sum(tensor.numel() for factors in adapter.modules.values() for tensor in factors.values()),
        "rms_change": root_mean_change(adapter, list(adapter.modules)),
        "rms_change_by_layer": change_by_layer(adapter),
        "training": adapter.about if "settings" in adapter.about else None,
        "loaders": loader_verdicts(file, adapter),
    }


def describe_run(folder: Path) -> dict[str, Any]:
    history, resumable = History.read(folder), []
    for path in checkpoints_in(folder):
        with contextlib.suppress(InputError):
            resumable.append(step_of(read_checkpoint(path).path))
    final_step = read_adapter(folder / "final").about.get("step") if (folder / "final").is_dir() else None
    best = min(history.validations, key=lambda line: line["val_loss"], default=None)
    recent = history.steps[-20:]
    return {
        "kind": "run",
        "finished": final_step == history.step,
        "step": history.step,
        "total_steps": history.info["total_steps"],
        "epoch": recent[-1]["epoch"] if recent else 0,
        "base_model": history.info["base_model"]["name"],
        "song_count": len(history.info["songs"]),
        "recent_loss": fmean(line["loss"] for line in recent) if recent else None,
        "seconds_a_step": fmean(line["seconds"] for line in recent) if recent else None,
        "best": best and {key: best[key] for key in ("step", "val_loss", "base_val_loss")},
        "checkpoints": [step_of(path) for path in checkpoints_in(folder)],
        "resumable": resumable,
        "final_adapter_step": final_step,
        "verdict": history.verdict(),
    }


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

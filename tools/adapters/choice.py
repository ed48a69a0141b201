"""Which adapters a command takes: `--adapter A [B ...] --strength S [S ...]`."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from ...checkpoint import AdapterWeights
from ...decoder import empty_decoder
from ...injection import match_modules
from ...run_folder import find_adapter
from ...runtime import InputError, inline, listing, say, user_path, warn
from ..arguments import number
from ..history import history_in
from ..models import Source
from ..verdict import choice_by_ear, verdict
from .facts import adaptable_shapes, base_model_for, recorded
from .reading import read_adapter


@dataclass
class ChosenAdapter:
    path: Path
    strength: float
    weights: AdapterWeights


def read_chosen(path: Path) -> AdapterWeights:
    """For a run's folder, says which save it stands for and what is known of that."""
    file = find_adapter(path)
    history = history_in(path)
    if file.parent != path and file.parent.is_relative_to(path):
        say(f"Taking {inline(file.parent.relative_to(path).as_posix())}/ of {inline(path)}")
    if history:
        say(f"  {verdict(history)} {choice_by_ear(history)}".rstrip())
    return read_adapter(file)


def add_adapter_flags(
    parser: argparse.ArgumentParser, required: bool, strengths: str = "one for each adapter, or one for all"
) -> None:
    parser.add_argument(
        "--adapter",
        type=user_path,
        nargs="+",
        action="append",
        required=required,
        help="one or more adapters or runs, all after one flag; a repeated flag takes its last value",
    )
    parser.add_argument("--strength", type=number(float), nargs="+", help=f"{strengths} (default: 1)")


def adapter_paths(options: argparse.Namespace) -> list[Path]:
    *earlier, paths = options.adapter
    if earlier:
        left_out = listing(str(path) for group in earlier for path in group)
        warn(f"a repeated --adapter takes its last value, not {left_out}; for several, write --adapter A B")
    return paths


def paths_and_strengths(options: argparse.Namespace) -> list[tuple[Path, float]]:
    """The list is empty without --adapter."""
    if not options.adapter:
        if options.strength:
            raise InputError("--strength needs an adapter; add --adapter")
        return []
    paths = adapter_paths(options)
    strengths = options.strength or [1.0]
    if len(strengths) == 1:
        strengths = strengths * len(paths)
    if len(strengths) != len(paths):
        raise InputError(
            f"--strength has {len(strengths)} values and --adapter has {len(paths)}; "
            "give one strength for each adapter, or one for all"
        )
    return list(zip(paths, strengths, strict=True))


def chosen_adapters(options: argparse.Namespace) -> list[ChosenAdapter]:
    return [ChosenAdapter(path, strength, read_chosen(path)) for path, strength in paths_and_strengths(options)]


def shared_base_model(chosen: list[ChosenAdapter], model: str | None, checkpoint_dir: str | None) -> Source:
    """The model that was asked for, else the one that the adapters record."""
    recording = [adapter for adapter in chosen if recorded(adapter.weights, "name")]
    names = sorted({recorded(adapter.weights, "name") for adapter in recording})
    if len(names) > 1 and not model:
        raise InputError(f"the adapters were trained on different models ({listing(names)}); choose one with --model")
    first = (recording or chosen)[0]
    return base_model_for(first.path, first.weights, model, checkpoint_dir)


def fitting_base_model(chosen: list[ChosenAdapter], model: str | None, checkpoint_dir: str | None) -> Source:
    """The same, once every adapter is known to fit its shapes."""
    source = shared_base_model(chosen, model, checkpoint_dir)
    shapes = adaptable_shapes(empty_decoder(source.config))
    for adapter in chosen:
        match_modules(adapter.weights, shapes, adapter.path)
    return source


def check_fingerprints(chosen: list[ChosenAdapter], source: Source, fingerprint: str) -> None:
    """One warning does for all that share a base model, as the saves of a run do."""
    others = [one.weights for one in chosen if recorded(one.weights, "fingerprint") not in ("", fingerprint)]
    for name in dict.fromkeys(recorded(weights, "name") for weights in others):
        warn(f"the adapter was trained on {name or 'a model'} with other weights than {source}")

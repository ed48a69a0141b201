"""Which adapters a command takes: `--adapter A [B ...] --strength S [S ...]`, and which save of a run's folder."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from ...checkpoint import AdapterWeights, find_adapter
from ...settings import InputError, inline, listing, say, warn
from ..arguments import number, user_path
from ..models import Source
from ..report.history import history_in, save_in
from ..report.verdict import advice, save_to_load
from .facts import base_model_for, recorded
from .reading import read_adapter


@dataclass
class ChosenAdapter:
    path: Path
    strength: float
    weights: AdapterWeights


def with_step(run: Path, name: str) -> str:
    save = save_in(run / name)
    return f"{name}/ (step {save.step})" if save else f"{name}/"


def note_on_choice(path: Path) -> str | None:
    """For a run's folder: which save it stands for, and what else there is. None for an adapter itself."""
    history = history_in(path)
    favoured = save_to_load(history) if history else None
    try:
        file = find_adapter(path)
    except InputError:
        if history and favoured and not (path / "final").exists():
            raise InputError(
                f"{inline(path)} has no final/, because its run has not finished; "
                f"name one of its saves, such as {inline(favoured.path)}"
            ) from None
        raise
    is_final = file.is_relative_to(path / "final")
    if not is_final and not history:
        return None
    taken = with_step(path, "final") if is_final else inline(file.relative_to(path))
    note = f"Taking {taken} of {inline(path)}."
    if history and favoured and not file.is_relative_to(favoured.path):
        return f"{note} Its verdict differs: {advice(history)} To take that one, name {inline(favoured.path)}"
    if history and history.validations:
        note += f" Its verdict: {advice(history)}"
    if (path / "best").is_dir():
        note += f" It also has {with_step(path, 'best')}."
    return note


def tell_choice(path: Path) -> None:
    if note := note_on_choice(path):
        say(note)


def read_chosen(path: Path) -> AdapterWeights:
    tell_choice(path)
    return read_adapter(path)


def add_adapter_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--adapter",
        type=user_path,
        nargs="+",
        action="append",
        required=required,
        help="one or more LoRA, DoRA or LoKr adapters, all after one flag; a repeated flag takes its last value",
    )
    parser.add_argument(
        "--strength", type=number(float), nargs="+", help="one for each adapter, or one for all (default: 1)"
    )


def paths_and_strengths(options: argparse.Namespace) -> list[tuple[Path, float]]:
    """The list is empty without --adapter."""
    if not options.adapter:
        if options.strength:
            raise InputError("--strength needs an adapter; add --adapter")
        return []
    *earlier, paths = options.adapter
    if earlier:
        left_out = listing(str(path) for group in earlier for path in group)
        warn(f"a repeated --adapter takes its last value, not {left_out}; for several, write --adapter A B")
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

"""`--adapter A [B ...] --strength S [S ...]`, for the commands that take several adapters."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from ...base_model import Source
from ...checkpoint import AdapterWeights, read_adapter
from ...console import InputError, listing, warn
from ..arguments import number, user_path
from .facts import base_model_for, recorded


@dataclass
class ChosenAdapter:
    path: Path
    strength: float
    weights: AdapterWeights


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


def chosen_adapters(options: argparse.Namespace) -> list[ChosenAdapter]:
    """Reads the adapters that the flags name. The list is empty without --adapter."""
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
    return [ChosenAdapter(path, strength, read_adapter(path)) for path, strength in zip(paths, strengths, strict=True)]


def shared_base_model(chosen: list[ChosenAdapter], model: str | None, checkpoint_dir: str | None) -> Source:
    """The model that was asked for, else the one that the adapters record."""
    recording = [adapter for adapter in chosen if recorded(adapter.weights, "name")]
    names = sorted({recorded(adapter.weights, "name") for adapter in recording})
    if len(names) > 1 and not model:
        raise InputError(f"the adapters were trained on different models ({listing(names)}); choose one with --model")
    first = (recording or chosen)[0]
    return base_model_for(first.path, first.weights, model, checkpoint_dir)

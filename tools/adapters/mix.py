"""Writes one plain LoRA that acts as several adapters together, each at its strength."""

import argparse
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ...checkpoint import AdapterWeights, BaseModelRecord, Factors, atomic_write
from ...decoder import empty_decoder
from ...injection import changed_shape, kronecker_factors, match_modules
from ...runtime import InputError, inline, progress_bar, release_freed_memory, say, user_path, warn
from ..arguments import add_model_flags, command_parser, number
from ..models import Source
from . import low_rank
from .choice import ChosenAdapter, add_adapter_flags, paths_and_strengths, shared_base_model
from .convert import check_new_folder, read_for_ace_step, warn_of_loaders
from .facts import adaptable_shapes, module_change, recorded
from .on_disk import moved_to_disk, write_lora
from .origins import about_the_mix, check_same_model

DEFAULT_RANK = 128
NOTABLE_LOSS = 0.1


class BaseWeights:
    """A model's weights, read one at a time."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.shapes = adaptable_shapes(empty_decoder(source.config))

    def read(self, module: str) -> Tensor:
        key = f"decoder.{module}.weight"
        return self.source.locate({key: self.shapes[module]})[key].read(key).float()


@dataclass
class Ingredient:
    """One adapter of the mix, and how much of its change the SVD has lost so far."""

    adapter: ChosenAdapter
    svd_rank: int
    squared_change: float = 0.0
    squared_loss: float = 0.0

    @property
    def is_plain_lora(self) -> bool:
        return self.adapter.weights.shape["adapter_type"] == "lora"

    @property
    def lost_share(self) -> float:
        return math.sqrt(self.squared_loss / self.squared_change) if self.squared_change else 0.0

    def rank_in(self, module: str) -> int:
        weights = self.adapter.weights
        if module not in weights.modules:
            return 0
        factors = weights.modules[module]
        if weights.is_lokr or "dora_scale" in factors:
            return min(self.svd_rank, *changed_shape(factors))
        return len(factors["lora_A"])

    def up_and_down(self, module: str, base: BaseWeights | None) -> tuple[Tensor, Tensor]:
        """At strength 1. Only weight decomposition needs the base model."""
        weights = self.adapter.weights
        factors = weights.modules[module]
        if "dora_scale" in factors:
            assert base is not None
            change = module_change(weights, module, base.read(module))
            found = low_rank.of_matrix(change.flatten(1), self.svd_rank)
        elif weights.is_lokr:
            first, second = kronecker_factors(factors)
            found = low_rank.of_kronecker_product(weights.scale(module) * first, second, self.svd_rank)
        else:
            return factors["lora_B"].flatten(1), factors["lora_A"].flatten(1)
        self.squared_change += found.squared_change
        self.squared_loss += found.squared_loss
        return found.up, found.down


def mixed_modules(
    ingredients: list[Ingredient], modules: list[str], rank: int, base: BaseWeights | None
) -> Iterator[tuple[str, Factors]]:
    """Factors side by side add their products. Zeros fill each module up to the one rank that every loader needs."""
    for module in progress_bar(modules, "Mixing"):
        present = [one for one in ingredients if module in one.adapter.weights.modules]
        ups = []
        downs = []
        for one in present:
            up, down = one.up_and_down(module, base)
            ups.append(one.adapter.strength * up)
            downs.append(down)
        spare = rank - sum(len(down) for down in downs)
        factors = {"lora_A": F.pad(torch.cat(downs), (0, 0, 0, spare)), "lora_B": F.pad(torch.cat(ups, 1), (0, spare))}
        if not factors["lora_B"].isfinite().all():
            raise InputError(f"{module} would hold NaN or infinity; lower --strength")
        yield module, factors
        release_freed_memory()


def base_for(chosen: list[ChosenAdapter], options: argparse.Namespace) -> BaseWeights | None:
    """Only weight decomposition needs one. A model that is named all the same must fit."""
    decomposed = [adapter for adapter in chosen if adapter.weights.is_decomposed]
    if not decomposed and not options.model:
        return None
    source = shared_base_model(decomposed + chosen, options.model, options.checkpoint_dir)
    base = BaseWeights(source)
    for adapter in chosen:
        match_modules(adapter.weights, base.shapes, adapter.path)
    for adapter in decomposed:
        name = recorded(adapter.weights, "name")
        if name not in ("", source.name):
            warn(f"{inline(adapter.path)} was trained on {inline(name)}, but is mixed as on {inline(source)}")
    return base


def tell_result(ingredients: list[Ingredient], mix: AdapterWeights, folder: Path) -> None:
    say(f"Wrote a LoRA of rank {mix.shape['rank']} to {inline(folder)}; play it at strength 1")
    for one in ingredients:
        lost = f"{one.lost_share:.1%} of its change was lost at rank {one.svd_rank}"
        outcome = "exact" if one.is_plain_lora else lost
        say(f"  {inline(one.adapter.path)} at strength {one.adapter.strength:g}: {outcome}")
    if trigger := mix.about.get("trigger"):
        say(f'Put "{inline(trigger)}" in the caption.')
    for one in ingredients:
        if one.lost_share > NOTABLE_LOSS:
            warn(
                f"the mix lacks {one.lost_share:.0%} of the change of {inline(one.adapter.path)}, so it may sound "
                "different; raise --rank, or use `merge`, which needs no SVD"
            )


def write_mix(chosen: list[ChosenAdapter], options: argparse.Namespace, folder: Path) -> None:
    check_same_model(chosen)
    base = base_for(chosen, options)
    ingredients = [Ingredient(adapter, options.rank or DEFAULT_RANK) for adapter in chosen]
    if options.rank and all(one.is_plain_lora for one in ingredients):
        warn("--rank is not used: it is for DoRAs and LoKrs, and LoRAs are mixed exactly, at the sum of their ranks")
    shapes = {name: changed_shape(factors) for one in chosen for name, factors in one.weights.modules.items()}
    rank = max(sum(one.rank_in(module) for one in ingredients) for module in shapes)
    mix = AdapterWeights({"adapter_type": "lora", "rank": rank, "alpha": rank}, {}, about_the_mix(chosen))
    if base and any(one.weights.is_decomposed for one in chosen) and recorded(mix, "name") != base.source.name:
        # The change was computed on this model, so the mix is right on no other.
        mix.about["base_model"] = cast(
            BaseModelRecord, {"name": base.source.name, "family": base.source.config.family}
        )  # the weights may not have been read
    with atomic_write(folder) as draft:
        write_lora(draft, mix, shapes, mixed_modules(ingredients, list(shapes), rank, base))
    tell_result(ingredients, mix, folder)
    warn_of_loaders(folder, mix.shape, list(shapes))


def main(arguments: list[str]) -> int:
    parser = command_parser("mix", __doc__)
    add_adapter_flags(parser, required=True)
    parser.add_argument("--output-dir", type=user_path, required=True, help="a folder that holds no adapter yet")
    rank_help = f"at which each DoRA or LoKr is approximated; LoRAs keep theirs (default: {DEFAULT_RANK})"
    parser.add_argument("--rank", type=number(int, least=1), help=rank_help)
    add_model_flags(parser, None)
    options = parser.parse_args(arguments)
    folder = options.output_dir.resolve()
    check_new_folder(folder)
    with tempfile.TemporaryDirectory(prefix="acestep-lora-") as scratch:
        chosen = []
        for place, (path, strength) in enumerate(paths_and_strengths(options)):
            weights = moved_to_disk(read_for_ace_step(path), Path(scratch, f"{place}.safetensors"))
            chosen.append(ChosenAdapter(path, strength, weights))
            release_freed_memory()
        write_mix(chosen, options, folder)
    return 0

"""Writes one plain LoRA that acts as several adapters together, each at its strength."""

import argparse
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base_model import Source, empty_decoder
from ...checkpoint import AdapterWeights, match_modules
from ...console import InputError, inline, progress_bar, say, warn
from ...device import CPU, return_freed_pages, seeded
from ...files import whole
from ...foreign_adapters import Factors, changed_shape
from ..arguments import add_model_flags, command_parser, number, user_path
from .choice import ChosenAdapter, add_adapter_flags, paths_and_strengths, shared_base_model
from .convert import check_new_folder, read_for_ace_step, warn_of_loaders
from .facts import adaptable_shapes, recorded
from .on_disk import moved_to_disk, write_lora
from .origins import about_the_mix, check_same_model

DEFAULT_RANK = 128
NOTABLE_LOSS = 0.1
# The randomised SVD looks at this many directions beyond the rank, and refines them so many times.
SPARE_DIRECTIONS = 64
REFINEMENTS = 3


def low_rank(change: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """up [out, rank] and down [rank, in], whose product is close to change [out, in]."""
    directions = min(rank + SPARE_DIRECTIONS, *change.shape)
    with seeded(CPU, 0):  # so that the same command writes the same file
        left, sizes, right = torch.svd_lowrank(change, q=directions, niter=REFINEMENTS)
    roots = sizes[:rank].sqrt()
    return left[:, :rank] * roots, (right[:, :rank] * roots).T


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
        if self.is_plain_lora:
            return weights.shape["rank"]
        return min(self.svd_rank, *changed_shape(weights.modules[module]))

    def up_and_down(self, module: str, base_weight: Tensor) -> tuple[Tensor, Tensor]:
        """At strength 1. base_weight: [out, in], whose values matter only to weight decomposition."""
        weights = self.adapter.weights
        if self.is_plain_lora:
            factors = weights.modules[module]
            return factors["lora_B"].flatten(1), factors["lora_A"].flatten(1)
        change = weights.change(module, base_weight)
        up, down = low_rank(change, self.rank_in(module))
        self.squared_change += float(change.square().sum())
        remainder = change.addmm_(up, down, alpha=-1)
        self.squared_loss += float(remainder.square().sum())
        return up, down


def base_weight_of(module: str, shape: tuple[int, int], source: Source, shapes: dict[str, tuple[int, ...]]) -> Tensor:
    key = f"decoder.{module}.weight"
    file, stored_key = source.locate({key: shapes[module]})[key]
    return file.read(stored_key).float().view(shape)


def mixed_modules(
    ingredients: list[Ingredient], shapes: dict[str, tuple[int, int]], rank: int, source: Source | None
) -> Iterator[tuple[str, Factors]]:
    """Factors side by side add their products. Zeros fill each module up to the one rank that every loader needs."""
    base_shapes = adaptable_shapes(empty_decoder(source)) if source else {}
    for module, shape in progress_bar(shapes.items(), "Mixing"):
        present = [one for one in ingredients if module in one.adapter.weights.modules]
        base_weight = torch.zeros(1, 1).expand(shape)
        if source and any("dora_scale" in one.adapter.weights.modules[module] for one in present):
            base_weight = base_weight_of(module, shape, source, base_shapes)
        ups = []
        downs = []
        for one in present:
            up, down = one.up_and_down(module, base_weight)
            ups.append(one.adapter.strength * up)
            downs.append(down)
        spare = rank - sum(len(down) for down in downs)
        factors = {"lora_A": F.pad(torch.cat(downs), (0, 0, 0, spare)), "lora_B": F.pad(torch.cat(ups, 1), (0, spare))}
        if not factors["lora_B"].isfinite().all():
            raise InputError(f"{module} would hold NaN or infinity; lower --strength")
        yield module, factors
        return_freed_pages()


def base_for(chosen: list[ChosenAdapter], options: argparse.Namespace) -> Source | None:
    """Only weight decomposition needs one. A model that is named all the same must fit."""
    decomposed = [adapter for adapter in chosen if adapter.weights.is_decomposed]
    if not decomposed and not options.model:
        return None
    source = shared_base_model(decomposed + chosen, options.model, options.checkpoint_dir)
    shapes = adaptable_shapes(empty_decoder(source))
    for adapter in chosen:
        match_modules(adapter.weights, shapes, adapter.path)
    for adapter in decomposed:
        name = recorded(adapter.weights, "name")
        if name not in ("", source.name):
            warn(f"{inline(adapter.path)} was trained on {inline(name)}, but is mixed as on {inline(source)}")
    return source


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
    source = base_for(chosen, options)
    ingredients = [Ingredient(adapter, options.rank or DEFAULT_RANK) for adapter in chosen]
    if options.rank and all(one.is_plain_lora for one in ingredients):
        warn("--rank is not used: it is for DoRAs and LoKrs, and LoRAs are mixed exactly, at the sum of their ranks")
    shapes = {name: changed_shape(factors) for one in chosen for name, factors in one.weights.modules.items()}
    rank = max(sum(one.rank_in(module) for one in ingredients) for module in shapes)
    mix = AdapterWeights({"adapter_type": "lora", "rank": rank, "alpha": rank}, {}, about_the_mix(chosen))
    with whole(folder) as draft:
        write_lora(draft, mix, shapes, mixed_modules(ingredients, shapes, rank, source))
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
            return_freed_pages()
        write_mix(chosen, options, folder)
    return 0

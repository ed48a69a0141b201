"""Building a strength into an adapter, so that the apps play it at their strength of 1."""

import math
from collections.abc import Iterable

from torch import Tensor

from ...checkpoint import AdapterWeights, Factors
from ...injection import factor_product, row_norms, weight_change
from ...runtime import InputError, say

LARGEST_ERROR = 0.1  # of the change, as a relative L2 distance
UNTOLD_ERROR = 1e-4


def at_strength(adapter: AdapterWeights, strength: float, weights: Iterable[tuple[str, Tensor]]) -> AdapterWeights:
    """Return an adapter of the same kind whose change of each weight is `strength` times this one's.

    weights: the base model's, for the modules with weight decomposition. The result is exact, except for such a LoKr.
    """
    modules = {name: with_scaled_product(factors, strength) for name, factors in adapter.modules.items()}
    squared_error = squared_change = 0.0
    for name, stored in weights:
        weight = stored.detach().cpu().float().flatten(1)
        scale = adapter.scale(name)
        wanted = strength * weight_change(adapter.modules[name], scale, weight)
        modules[name] = decomposed_at_strength(adapter.modules[name], scale, weight, strength)
        squared_error += float((weight_change(modules[name], scale, weight) - wanted).square().sum())
        squared_change += float(wanted.square().sum())
    error = math.sqrt(squared_error / squared_change) if squared_change else 0.0
    if error > LARGEST_ERROR:
        raise InputError(
            f"this adapter's weight decomposition cannot hold a strength of {strength:g}, and would be {error:.0%} "
            "off; `merge` builds any strength into a model"
        )
    if error > UNTOLD_ERROR and adapter.is_lokr:
        say(f"A LoKr with weight decomposition cannot hold a strength exactly. This one's change is {error:.1%} off")
    about = adapter.about.copy()
    about["strength"] = strength * about.get("strength", 1)
    about["validation"] = None  # that was of other weights
    return AdapterWeights(adapter.shape, modules, about)


def with_scaled_product(factors: Factors, by: float | Tensor) -> Factors:
    """Return the factors with their product multiplied. For a LoRA, `by` may have a value for each row."""
    part = next(part for part in ("lora_B", "lokr_w1", "lokr_w1_a") if part in factors)
    return factors | {part: (factors[part].flatten(1) * by).view_as(factors[part])}


def decomposed_at_strength(factors: Factors, scale: float, weight: Tensor, strength: float) -> Factors:
    """Return the factors of one module with weight decomposition. weight: its frozen W, [out, in].

    Each adapted row is d (W + P), where P is the factors' product and d the row's stretch. At strength s it must be
    e (W + s d / e P), with e = 1 - s + s d. A LoKr has no factor for each row, so there d / e is taken as 1.
    """
    lengths = factors["dora_scale"]
    stretch = lengths.flatten() / row_norms(weight + scale * factor_product(factors))
    new_stretch = 1 - strength + strength * stretch
    by_row = (strength * stretch / new_stretch)[:, None]
    scaled = with_scaled_product(factors, by_row if "lora_B" in factors else strength)
    new_lengths = new_stretch * row_norms(weight + scale * factor_product(scaled))
    return scaled | {"dora_scale": new_lengths.view_as(lengths)}

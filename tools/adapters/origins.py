"""Whether adapters belong to one model, and what a mix of them records."""

import itertools

from ...checkpoint import AdapterMetadata, AdapterWeights
from ...injection import changed_shape
from ...runtime import InputError, inline
from ..synthetic import REAL_XL
from .choice import ChosenAdapter
from .facts import hint_ratio_of, in_first_layer, published_shapes, recorded


def model_sizes(adapter: AdapterWeights) -> dict[str, object]:
    """What its shapes tell of the model. The width shows in every module, so adapters need share no target."""
    xl_shapes = published_shapes()["XL"]
    sizes: dict[str, object] = {}
    for module, factors in adapter.modules.items():
        name = in_first_layer(module)
        shape = changed_shape(factors)
        sizes["width"] = shape[xl_shapes[name].index(REAL_XL["hidden_size"])]
        sizes[name.removeprefix("layers.0.")] = list(shape)
    return sizes


def recorded_difference(first: AdapterWeights, second: AdapterWeights) -> str | None:
    """The fingerprints decide where both have one, since a model's folder can have any name."""
    names = [inline(recorded(adapter, "name")) for adapter in (first, second)]
    fingerprints = [recorded(adapter, "fingerprint") for adapter in (first, second)]
    identities = fingerprints if all(fingerprints) else names
    if not all(identities) or identities[0] == identities[1]:
        return None
    return " and ".join(names) if all(names) and names[0] != names[1] else "their weights differ"


def check_same_model(chosen: list[ChosenAdapter]) -> None:
    sizes = {adapter.path: model_sizes(adapter.weights) for adapter in chosen}
    for first, second in itertools.combinations(chosen, 2):
        both = f"{inline(first.path)} and {inline(second.path)} are for different models"
        for name, ours in sizes[first.path].items():
            theirs = sizes[second.path].get(name, ours)
            if theirs != ours:
                raise InputError(f"{both} (their {name} is {ours} and {theirs}); mix 2B with 2B, and XL with XL")
        if difference := recorded_difference(first.weights, second.weights):
            raise InputError(f"{both} ({difference}); to hear them on one all the same, use `merge` with --model")


def about_the_mix(chosen: list[ChosenAdapter]) -> AdapterMetadata:
    """Like any adapter's record, it holds no paths."""
    adapters = [adapter.weights for adapter in chosen]
    ratios = [hint_ratio_of(adapter) for adapter in adapters]
    about: AdapterMetadata = {
        "mix": [{"adapter_type": one.weights.shape["adapter_type"], "strength": one.strength} for one in chosen],
        # The advice on the planner has to suit every part, and one that never saw hints decides it.
        "settings": {"hint_ratio": max(ratios) if all(ratios) else 0},
    }
    for adapter in adapters:
        if recorded(adapter, "name") or recorded(adapter, "fingerprint"):
            about.setdefault("base_model", adapter.about["base_model"])
    # The trigger of an earlier mix is itself a list.
    words = [word.strip() for adapter in adapters for word in adapter.trigger_phrase.split(",")]
    if trigger := ", ".join(dict.fromkeys(filter(None, words))):
        about["trigger"] = trigger
    return about

"""Finding the settings from which PEFT or LyCORIS builds an adapter's factors."""

import itertools
from typing import Any

import torch
from torch import nn

from ...checkpoint import CONVOLUTION, AdapterWeights, Factors
from ...injection import changed_shape, kronecker_factors, lokr_structure
from ...runtime import InputError, listing
from .foreign import KERNEL_SIZE


def is_built_by(shape: dict[str, Any], name: str, factors: Factors) -> bool:
    """Whether LyCORIS makes factors of exactly these sizes from these settings."""
    rows, columns = changed_shape(factors)
    layer: nn.Linear | nn.Conv1d
    if name == CONVOLUTION:
        layer = nn.Conv1d(columns // KERNEL_SIZE, rows, KERNEL_SIZE, device="meta")
    else:
        layer = nn.Linear(columns, rows, device="meta")
    # LyCORIS fills the factors with random numbers, which must not come out of the host's streams.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        structure = lokr_structure(layer, shape | {"lokr_weight_decompose": False})
    built = {part: factor.shape for part, factor in structure.named_parameters()}
    return built == {part: factor.shape for part, factor in factors.items() if part != "dora_scale"}


def with_whole_factors(adapter: AdapterWeights) -> AdapterWeights:
    modules = {}
    for name, factors in adapter.modules.items():
        first, second = kronecker_factors(factors)
        if name == CONVOLUTION and second.shape[1] % KERNEL_SIZE == 0:
            second = second.unflatten(1, (-1, KERNEL_SIZE))
        modules[name] = {"lokr_w1": first * adapter.scale(name), "lokr_w2": second}
        if "dora_scale" in factors:
            modules[name]["dora_scale"] = factors["dora_scale"]
    shape = adapter.shape | {"lokr_full_matrix": True, "lokr_linear_dim": factor_sizes(adapter)[-1]}
    return AdapterWeights(shape, modules, adapter.about)


def factor_sizes(adapter: AdapterWeights) -> list[int]:
    matrices = [matrix for factors in adapter.modules.values() for matrix in kronecker_factors(factors)]
    return sorted({size for matrix in matrices for size in matrix.shape})


def rebuildable(adapter: AdapterWeights) -> AdapterWeights:
    """The same change, under one shape from which PEFT or LyCORIS builds exactly these factors.

    The official app's loader needs that, and so does training on from the adapter.
    """
    if adapter.is_decomposed and not all("dora_scale" in factors for factors in adapter.modules.values()):
        raise InputError("only some of the adapter's modules have weight decomposition; use `merge` instead")
    if not adapter.is_lokr:
        return adapter
    # Settings are tried until LyCORIS builds factors of these sizes. Its `factor` is an upper limit for the first
    # factor's size, so it may lie just above one of the sizes, and -1 is no limit.
    sizes = factor_sizes(adapter)
    limits = [adapter.shape["lokr_factor"], -1, *sizes, *(size + 1 for size in sizes)]
    for layout, limit, unbalanced in itertools.product((adapter, with_whole_factors(adapter)), limits, (False, True)):
        shape = layout.shape | {"lokr_factor": limit, "lokr_unbalanced_factorization": unbalanced}
        if all(is_built_by(shape, name, factors) for name, factors in layout.modules.items()):
            return AdapterWeights(shape, layout.modules, adapter.about)
    raise InputError(f"no single LoKr setting builds the factors of {listing(adapter.modules, 3)}; use `merge` instead")

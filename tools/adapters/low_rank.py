"""A change of a weight [out, in] as the two factors of a LoRA, by its largest singular values."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import CPU, seeded

# The randomised SVD looks at this many directions beyond the rank, and refines them so many times.
SPARE_DIRECTIONS = 64
REFINEMENTS = 3


class Approximation(NamedTuple):
    up: Tensor  # [out, rank]
    down: Tensor  # [rank, in]
    squared_change: float  # |change|²
    squared_loss: float  # |change - up @ down|²


def squared_norm(matrix: Tensor) -> float:
    """By rows, which needs no second matrix."""
    return float(torch.linalg.vector_norm(matrix, dim=1).square().sum())


def of_matrix(change: Tensor, rank: int) -> Approximation:
    """A full SVD of one of XL's weights would take many times as long."""
    directions = min(rank + SPARE_DIRECTIONS, *change.shape)
    with seeded(CPU, 0):  # so that the same command writes the same file
        left, sizes, right = torch.svd_lowrank(change, q=directions, niter=REFINEMENTS)
    roots = sizes[:rank].sqrt()
    up = left[:, :rank] * roots
    down = (right[:, :rank] * roots).T
    return Approximation(up, down, squared_norm(change), squared_norm(change.addmm(up, down, alpha=-1)))


def of_kronecker_product(first: Tensor, second: Tensor, rank: int) -> Approximation:
    """Its singular values and vectors are the products of its two factors', so the change is never made."""
    first_left, first_sizes, first_right = torch.linalg.svd(first, full_matrices=False)
    second_left, second_sizes, second_right = torch.linalg.svd(second, full_matrices=False)
    sizes, order = torch.kron(first_sizes, second_sizes).sort(descending=True, stable=True)
    of_first = order[:rank] // len(second_sizes)
    of_second = order[:rank] % len(second_sizes)
    roots = sizes[:rank].sqrt()
    up = torch.einsum("ar,br,r->abr", first_left[:, of_first], second_left[:, of_second], roots).flatten(0, 1)
    down = torch.einsum("ra,rb,r->rab", first_right[of_first], second_right[of_second], roots).flatten(1)
    return Approximation(up, down, float(sizes.square().sum()), float(sizes[rank:].square().sum()))

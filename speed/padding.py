"""Conditions that are padded to a fixed size, so that passes over different songs can share a CUDA graph."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..decoder import Conditions, CrossAttention, Decoder


class PaddedConditions(NamedTuple):
    """The songs' conditions end to end, then zeros. Passes of one shape can share a CUDA graph."""

    rows: Tensor  # [B x R, width]
    lengths: Tensor  # [B]


class Padding(NamedTuple):
    """Finds each song's rows in padded conditions."""

    places: Tensor  # [B x R]: for each song, the R rows from its first one on
    bias: Tensor  # [B, 1, 1, R]: 0 where that row is the song's own, and -inf elsewhere


def padding_for(condition: Tensor, lengths: Tensor) -> Padding:
    """condition: [1, B x R, width]; lengths: [B]."""
    offsets = torch.arange(condition.shape[1] // len(lengths), device=condition.device)
    firsts = lengths.cumsum(0) - lengths
    is_beyond = offsets >= lengths.view(-1, 1, 1, 1)
    bias = condition.new_zeros(is_beyond.shape).masked_fill(is_beyond, -math.inf)
    return Padding((firsts[:, None] + offsets).flatten(), bias)


class PaddingCrossAttention(CrossAttention):
    def attend_by_song(self, q: Tensor, k: Tensor, v: Tensor, rows: list[int] | Padding) -> Tensor:
        if not isinstance(rows, Padding):
            return super().attend_by_song(q, k, v, rows)
        k, v = (one[0].index_select(0, rows.places).unflatten(0, (len(q), -1)) for one in (k, v))
        return self.attend(q, k, v, rows.bias)


class PaddingDecoder(Decoder):
    def embed_conditions(self, conditions: Conditions, dtype: torch.dtype) -> tuple[Tensor, Any]:
        if not isinstance(conditions, PaddedConditions):
            return super().embed_conditions(conditions, dtype)
        condition = self.condition_embedder(conditions.rows.to(dtype)[None])
        return condition, padding_for(condition, conditions.lengths)


def accept_padded_conditions(decoder: nn.Module) -> None:
    """Change the classes of the two blocks that must know of padding. All names and weights stay."""
    padding_classes: dict[type, type] = {Decoder: PaddingDecoder, CrossAttention: PaddingCrossAttention}
    for module in decoder.modules():
        module.__class__ = padding_classes.get(type(module), type(module))

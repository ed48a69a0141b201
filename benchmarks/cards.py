"""What the memory plan chooses on each size of card, for twenty four-minute songs. It estimates, and needs no GPU."""

import torch

from acestep_lora import TrainConfig
from acestep_lora.decoder import FRAMES_PER_SECOND, empty_decoder
from acestep_lora.injection import choose_targets
from acestep_lora.settings import Facts, resolve
from acestep_lora.speed.batches import BatchSize
from acestep_lora.speed.hardware import CUDA_RESERVE_BYTES
from acestep_lora.speed.plan import choose_plan, training_estimate
from acestep_lora.tools.synthetic import REAL_2B, REAL_XL, config_of

from .common import LIVE_ROWS

GIB = 2**30
OTHER_USE_GIB = 0.7
SONGS = 20


def choice(fields: dict, card_gib: int, target_mlp: bool) -> str:
    decoder = empty_decoder(config_of(fields))
    config = resolve(TrainConfig(target_mlp=target_mlp, val_every=1, sample_every=1), Facts(precision="bf16"))
    batch = BatchSize(songs=1, frames=240 * FRAMES_PER_SECOND, rows=LIVE_ROWS)
    estimate = training_estimate(decoder, choose_targets(decoder, config), batch, SONGS, config, torch.device("cuda"))
    free = int((card_gib - OTHER_USE_GIB) * GIB) - CUDA_RESERVE_BYTES
    plan = choose_plan(estimate, free, checkpointing=None, offloaded=None, graphs=True)
    if not estimate.fits(plan, free):
        return "too tight"
    if plan.offloaded:
        return f"{plan.offloaded} offloaded, in {plan.offloaded * estimate.layer_weights / GIB:.1f} GiB"
    return f"{'graphs, ' if plan.graphs else ''}{plan.recomputed or 'none'} recomputed"


def table() -> str:
    lines = ["| Card | 2B, of 24 layers | XL, of 32 | XL with `--no-target-mlp` |", "|---|---|---|---|"]
    for gib in (4, 6, 8, 12, 16, 24):
        cells = [choice(REAL_2B, gib, True), choice(REAL_XL, gib, True), choice(REAL_XL, gib, False)]
        lines.append(f"| {gib} GB | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())

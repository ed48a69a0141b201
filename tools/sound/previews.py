"""Audio previews during training, from the songs' own stored conditioning and fixed seeds."""

import contextlib
from pathlib import Path

import torch

from ...base_model import Source
from ...console import say
from ...data import reread
from ...decoder import FRAMES_PER_SECOND
from ...model import facts_of
from ...run import Event, Run
from ..encoders.parts import VAE_FOLDER, find_part
from ..encoders.vae import decode, load_half
from .sampler import Sampling, generate, seeded_noise
from .wav import write_wav

PREVIEW_FRAMES = 30 * FRAMES_PER_SECOND


class Previews:
    """Of two songs: one that is trained on, and one that is held out if there is any."""

    def __init__(self, run: Run) -> None:
        self.run, self.folder = run, run.folder.path / "samples"
        self.songs = [*run.data.held_out[:1], *run.data.training][:2]
        self.sampling = Sampling.usual(facts_of(run.model.decoder).is_turbo)
        self.vae: Source | None = None

    def __call__(self, event: Event) -> None:
        if event["event"] == "start":  # so that whatever previews lack is told at once
            self.write("base")
        elif event["event"] == "epoch" and event["epoch"] % (self.run.config.sample_every or 1) == 0:
            self.write("base")
            self.write(f"step_{event['step']:06d}")

    def write(self, name: str) -> None:
        run, is_base = self.run, name == "base"
        paths = {song: self.folder / f"{name}_song_{song}.wav" for song in self.songs}
        if is_base and all(path.exists() for path in paths.values()):
            return
        local = Source("", Path(run.config.model)) if Path(run.config.model).is_absolute() else None
        self.vae = self.vae or find_part(VAE_FOLDER, run.config.checkpoint_dir, local)
        with torch.random.fork_rng([]):
            decoder = load_half(self.vae, "decoder", run.model.device)  # each time, so that training has its memory
        for song, path in paths.items():
            _, context, condition = reread(run.data.songs[song])
            context = context[:PREVIEW_FRAMES]
            with run.evaluating(), run.adapter.disabled() if is_base else contextlib.nullcontext():
                latents = generate(run.model, seeded_noise(len(context), song), context, condition, self.sampling)
            write_wav(path, decode(decoder, latents))
        say(f"Previews: {self.folder / name}_song_*.wav")

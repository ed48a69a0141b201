"""Audio previews during training, from the songs' own stored conditioning and fixed seeds."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from ...base_model import BaseModel, Source
from ...console import Event, say
from ...data import live_tensors, load_pickle, plain_name, tensor_files_in
from ...decoder import FRAMES_PER_SECOND
from ...options import TrainConfig
from ..encoders.parts import VAE_FOLDER, find_part
from ..encoders.vae import decode, load_half
from .sampler import Sampling, generate, seeded_noise
from .wav import write_wav

PREVIEW_FRAMES = 30 * FRAMES_PER_SECOND
# Lends the model for generating: with the run's adapter, or as the base model.
Evaluating = Callable[[bool], AbstractContextManager[BaseModel]]


class Previews:
    """Of two songs: one that is trained on, and one that is held out if there is any."""

    def __init__(self, config: TrainConfig, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.folder = Path(config.output_dir) / "samples"
        self.song_files: dict[int, Path] = {}
        self.vae: Source | None = None

    def listen(self, event: Event, evaluating: Evaluating) -> None:
        if event["event"] == "start":
            self.choose_songs(event["songs"])
            self.write("base", evaluating)  # so that whatever previews lack is told at once
        elif event["event"] == "epoch" and event["epoch"] % (self.config.sample_every or 1) == 0:
            self.write("base", evaluating)
            self.write(f"step_{event['step']:06d}", evaluating)

    def choose_songs(self, songs: list[dict]) -> None:
        files = {plain_name(path.name): path for path in tensor_files_in(Path(self.config.tensor_dir))}
        held_out = [number for number, song in enumerate(songs) if song["held_out"]]
        trained = [number for number, song in enumerate(songs) if not song["held_out"]]
        self.song_files = {number: files[songs[number]["name"]] for number in (held_out[:1] + trained)[:2]}

    def write(self, name: str, evaluating: Evaluating) -> None:
        paths = {song: self.folder / f"{name}_song_{song}.wav" for song in self.song_files}
        if name == "base" and all(path.exists() for path in paths.values()):
            return
        model_path = Path(self.config.model)
        local_model = Source("", model_path) if model_path.is_absolute() else None
        self.vae = self.vae or find_part(VAE_FOLDER, self.config.checkpoint_dir, local_model)
        with torch.random.fork_rng([]):
            decoder = load_half(self.vae, "decoder", self.device)  # each time, so that training has its memory
        for song, path in paths.items():
            _, context, condition = live_tensors(load_pickle(self.song_files[song]))
            context = context[:PREVIEW_FRAMES]
            with evaluating(name != "base") as model:
                latents = generate(model, seeded_noise(len(context), song), context, condition, Sampling.usual(model))
            write_wav(path, decode(decoder, latents))
        say(f"Previews: {self.folder / name}_song_*.wav")

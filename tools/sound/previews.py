"""Audio previews during training, from the user's own prompts or from two songs' stored conditioning."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ...acestep_lora import Evaluating
from ...checkpoint import remove
from ...data import Dataset, unpadded_tensors
from ...decoder import FRAMES_PER_SECOND
from ...run_folder import Event
from ...runtime import CPU, detail, inline, is_out_of_memory, say
from ..encoders.conditioning import Conditioner
from ..encoders.parts import VAE_FOLDER, find_part
from ..encoders.vae import decode, load_half
from ..history import add_to_info
from ..models import Source, find_model
from .prompt import DEFAULT_SECONDS, Prompt, encode_prompts, read_prompts
from .sampler import Inputs, Sampling, generate, seeded_noise
from .wav import write_wav

CAPTION_IN_NAME = 40  # characters


def name_of(number: int, prompt: Prompt) -> str:
    """Any change to a prompt changes its name, so that no earlier preview passes for one of it."""
    words = "-".join(re.findall(r"[^\W_]+", prompt.text.caption))[:CAPTION_IN_NAME]
    digest = hashlib.sha256(repr(prompt).encode()).hexdigest()[:6]
    return f"prompt_{number}_{words}_{digest}"


class Previews:
    def __init__(self, data: Dataset, device: torch.device, show_work: Callable[[bool], None]) -> None:
        """show_work: is called with True before previews are made, and with False once their files have changed."""
        self.data = data
        self.show_work = show_work
        self.config = config = data.config
        self.device = device
        self.folder = Path(config.output_dir) / "samples"
        self.vae: Source | None = None
        self.prompts = read_prompts(Path(config.sample_prompts)) if config.sample_prompts else []
        self.inputs: dict[str, Inputs] = {}  # by the ends of their files' names
        self.headings: dict[str, str] = {}  # for the report, by the same
        self.best_only: str | None = None  # the version that was made only because it is best/
        if self.prompts:
            self.take_prompts()

    def take_prompts(self) -> None:
        for number, prompt in enumerate(self.prompts, 1):
            detail(f"Preview {number}, with seed {prompt.seed}: {inline(prompt.text.caption)}")
        checkpoint_dir = self.config.checkpoint_dir
        with torch.random.fork_rng([]):
            conditioner = Conditioner(
                find_model(self.config.model or "turbo", checkpoint_dir), checkpoint_dir, self.device
            )
            encoded = encode_prompts(self.prompts, conditioner)
        names = [name_of(number, prompt) for number, prompt in enumerate(self.prompts, 1)]
        self.inputs = dict(zip(names, encoded, strict=True))
        for name, prompt in zip(names, self.prompts, strict=True):
            self.headings[name] = f"{prompt.text.caption} (seed {prompt.seed})"

    def take_songs(self) -> None:
        """Take two songs: one that is trained on, and one that is held out if there is any."""
        for song in (self.data.held_out[:1] + list(self.data.repeats))[:2]:
            number = self.data.songs.index(song)
            stored = unpadded_tensors(song.load())
            context = stored.context[: DEFAULT_SECONDS * FRAMES_PER_SECOND]
            self.inputs[f"song_{number}"] = Inputs(seeded_noise(len(context), number), context, stored.condition)
            self.headings[f"song_{number}"] = song.title

    def listen(self, event: Event, evaluating: Evaluating) -> None:
        version = f"step_{event['step']:06d}"
        if event["event"] == "start":
            for prompt in self.prompts:
                prompt.mention_missing(", ".join(event["triggers"]))
            if not self.prompts:
                self.take_songs()
            add_to_info(self.folder.parent, previews=self.headings)
            # A kill may have come between this step's checkpoint and its previews.
            if event["step"] and self.is_due(event["epochs_done"]):
                owed = [name for name in self.lacking(version) if name not in self.lacking("base")]
                self.write(version, owed, evaluating)
            self.write("base", self.lacking("base"), evaluating)  # so that whatever previews need is told at once
        elif event.get("kind") == "best":  # it may be the recommended save, and its weights are in the model only now
            self.write(version, list(self.inputs), evaluating, replaces=self.best_only)
            self.best_only = version
        elif event.get("kind") == "final" or (event["event"] == "epoch" and self.is_due(event["epoch"])):
            for wanted in ("base", version):
                self.write(wanted, self.lacking(wanted), evaluating)
            if self.best_only == version:
                self.best_only = None

    def lacking(self, version: str) -> list[str]:
        return [name for name in self.inputs if not (self.folder / f"{version}_{name}.wav").exists()]

    def is_due(self, epochs_done: float) -> bool:
        return epochs_done % (self.config.sample_every or 1) == 0

    def write(self, version: str, names: list[str], evaluating: Evaluating, replaces: str | None = None) -> None:
        """Make the named previews. version and replaces: base, or step_ and its number."""
        if not names:
            return
        self.show_work(True)
        try:
            self.make(version, names, evaluating)
            for name in names if replaces else []:
                remove(self.folder / f"{replaces}_{name}.wav")
        finally:
            self.show_work(False)

    def make(self, version: str, names: list[str], evaluating: Evaluating) -> None:
        wanted = {self.folder / f"{version}_{name}.wav": self.inputs[name] for name in names}
        model_path = Path(self.config.model or "turbo")
        local_model = Source("", model_path) if model_path.is_absolute() else None
        self.vae = self.vae or find_part(VAE_FOLDER, self.config.checkpoint_dir, local_model)
        with evaluating(version != "base") as model:
            latents = {path: generate(model, *inputs, Sampling.usual(model)) for path, inputs in wanted.items()}
        try:
            self.write_audio(self.vae, latents, self.device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            say(f"{self.device} has no room for the VAE beside the run, so the CPU decodes these previews")
            self.write_audio(self.vae, latents, CPU)
        detail(f"Previews: {inline(self.folder / version)}_*.wav")

    def write_audio(self, vae: Source, latents: dict[Path, Tensor], device: torch.device) -> None:
        with torch.random.fork_rng([]):
            decoder = load_half(vae, "decoder", device)  # each time, so that training has its memory
        for path, song in latents.items():
            write_wav(path, decode(decoder, song))

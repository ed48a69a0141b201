"""A cover: a song's hints, played under another caption and other lyrics."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ...decoder import FRAMES_PER_SECOND
from ...runtime import InputError, inline, say, warn
from ..audio import SAMPLES_A_FRAME, peak_of, read_audio, survey
from ..encoders.conditioning import release
from ..encoders.hints import Hinter
from ..encoders.vae import encode, load_half
from ..level import SILENT_PEAK
from ..models import Source
from .prompt import SECONDS_LIMITS, Prompt, plain_inputs
from .sampler import Cover, Inputs


class Original(NamedTuple):
    """The song that is covered."""

    path: Path
    audio: Tensor  # [2, samples]
    strength: float

    @classmethod
    def read(cls, path: Path, most_frames: int | None, strength: float) -> "Original":
        most_seconds = most_frames / FRAMES_PER_SECOND if most_frames else None
        try:
            if not most_seconds and survey(path).frames > SECONDS_LIMITS["most"] * FRAMES_PER_SECOND:
                raise InputError(f"it is over the limit of {SECONDS_LIMITS['most']} seconds; give a shorter --duration")
            original = cls(path, read_audio(path, most_seconds), strength)
        except InputError as error:
            raise InputError(f"--cover {inline(path)}: {error}") from error
        if most_frames and original.frames < most_frames:
            say(f"Note: the cover ends with its song, after {original.frames / FRAMES_PER_SECOND:g} s")
        if peak_of(original.audio) < SILENT_PEAK:
            warn(f"{inline(path)} is silent, so the cover has nothing to follow")
        return original

    @property
    def frames(self) -> int:
        return self.audio.shape[1] // SAMPLES_A_FRAME


def encode_cover(original: Original, prompt: Prompt, hinter: Hinter, vae: Source) -> tuple[Inputs, Cover]:
    """What a plain sample would get, and what takes its place in the first steps. No encoder stays in memory."""
    conditioner = hinter.conditioner
    text = conditioner.fitted(prompt.text, prompt.seconds, "the prompt")
    plain, hinted = conditioner.conditions([(text, prompt.seconds, False), (text, prompt.seconds, True)])

    say(f"Making the hints of {inline(original.path)}")
    latents = encode(load_half(vae, "encoder", conditioner.device), original.audio)
    release(conditioner.device)
    context = hinter.load().context(latents)
    release(conditioner.device)
    return plain_inputs(prompt, conditioner.silence, plain), Cover(context, hinted, original.strength)

"""Encoding songs: three passes, each with one model. The VAE, the text encoder, the condition encoder."""

import argparse
import contextlib
import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...base_model import Source
from ...console import InputError, RunError, inline, say, warn
from ...decoder import FRAMES_PER_SECOND
from ...files import file_digest
from ...song_files import plain_name
from ..encoders.conditioning import Conditioner, release
from ..encoders.encoder import context_for
from ..encoders.parts import stamp
from ..encoders.vae import VAE_FILE, encode, load_half
from .audio import peak_of, read_audio, survey
from .level import SILENT_PEAK, normalise
from .prompts import INSTRUMENTAL, SongText
from .record import Entry
from .stored import stored_latents, stored_metadata
from .tensor_folder import FORMAT_VERSION, TensorFolder, digest


@dataclass
class Job:
    entry: Entry
    name: str  # of its tensor file
    text: SongText
    repeat: int | None
    frames: int = 0  # an estimate, until its latents are there
    audio_key: str = ""  # changes with all that decides the latents
    text_key: str = ""  # and this with all that decides the file
    is_silent: bool = False
    is_current: bool = False

    @property
    def seconds(self) -> int:
        return self.frames // FRAMES_PER_SECOND


def healthy(jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if not job.entry.problem]


@contextlib.contextmanager
def left_out_if_bad(job: Job) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        job.entry.problem = str(error)


def time_text(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def with_progress(jobs: list[Job], what: str, costs: list[int]) -> Iterator[Job]:
    """In plain lines, which a notebook and a log show too. `costs` are the songs' shares of the work."""
    started = time.monotonic()
    total = sum(costs)
    done = 0
    for number, (job, cost) in enumerate(zip(jobs, costs, strict=True), 1):
        line = f"{what} {number} of {len(jobs)}: {inline(job.entry.name)}"
        if done:
            line += f" (about {time_text((time.monotonic() - started) * (total - done) / done)} left)"
        say(line)
        yield job
        done += cost


class Preparation:
    def __init__(self, options: argparse.Namespace, conditioner: Conditioner, vae: Source | None) -> None:
        """Without a VAE, the songs are tensor files to repair."""
        self.options = options
        self.conditioner = conditioner
        self.vae = vae
        self.folder = TensorFolder(options.tensor_dir)
        self.vae_stamp = stamp([vae.file(VAE_FILE)]) if vae else None
        self.text_stamp = conditioner.stamp()
        self.about = {"model": conditioner.model.name, "model_family": conditioner.model.config.family}

    def run(self, jobs: list[Job]) -> None:
        for job in healthy(jobs):
            with left_out_if_bad(job):
                self.identify_audio(job)
        self.folder.begin()
        if unencoded := [job for job in healthy(jobs) if not self.has_latents(job)]:
            self.encode_audio(unencoded)
        for job in healthy(jobs):
            with left_out_if_bad(job):
                self.plan_text(job)
        if changed := [job for job in healthy(jobs) if not job.is_current]:
            release(self.conditioner.device)
            self.encode_texts(changed)
            release(self.conditioner.device)
            self.write_songs(changed)
        self.folder.finish({job.name: job.audio_key for job in healthy(jobs)}, self.options.source, self.about)

    # The keys are stored in every prepared file. Whatever is added to one must leave it as it was for other songs.

    def identify_audio(self, job: Job) -> None:
        path = job.entry.path
        settings = [self.vae_stamp, self.options.max_duration, self.options.normalize]
        if self.vae:
            found = survey(path, self.options.max_duration)
            job.frames = int(found.seconds * FRAMES_PER_SECOND)
            if found.channels > 2:  # older files hold only the first two channels
                settings.append("downmix")
        try:
            job.audio_key = digest(file_digest(path), *settings)
        except OSError as error:
            raise InputError(f"it cannot be opened ({error.strerror}); check it and its permissions") from error
        self.folder.claim(job.name, path)

    def text_key(self, job: Job, text: SongText) -> str:
        repeat = [job.repeat] if job.repeat else []
        return digest(job.audio_key, self.text_stamp, dataclasses.asdict(text), *repeat)

    def has_latents(self, job: Job) -> bool:
        return self.folder.is_staged(job.audio_key) or job.audio_key in self.folder.name_with_audio

    def load_vae(self, vae: Source) -> Any:
        try:
            return load_half(vae, "encoder", self.conditioner.device)
        except InputError as error:  # work has begun, so this is a failed run
            raise RunError(str(error)) from error

    def encode_audio(self, jobs: list[Job]) -> None:
        encoder = self.load_vae(self.vae) if self.vae else None
        for job in with_progress(jobs, "Audio", [job.frames or 1 for job in jobs]):
            if not self.has_latents(job):  # a copy of an earlier song has them by now
                with left_out_if_bad(job):
                    self.make_latents(job, encoder)

    def make_latents(self, job: Job, encoder: Any) -> None:
        max_duration = self.options.max_duration
        if encoder is None:
            most_frames = round(max_duration * FRAMES_PER_SECOND) if max_duration else None
            self.stage_latents(job, stored_latents(job.entry.path)[:most_frames], is_silent=False)
        else:
            audio = normalise(read_audio(job.entry.path, max_duration), self.options.normalize)
            self.stage_latents(job, encode(encoder, audio), is_silent=peak_of(audio) < SILENT_PEAK)

    def stage_latents(self, job: Job, latents: Tensor, is_silent: bool) -> None:
        if not latents.isfinite().all():
            raise InputError("its latents hold NaN or infinity; prepare it from a clean export of the song")
        self.folder.stage(job.audio_key, {"latents": latents, "is_silent": torch.tensor(is_silent)})

    def plan_text(self, job: Job) -> None:
        """Decides whether the song's file has to be written, and if so has its latents staged."""
        folder = self.folder
        earlier = folder.name_with_audio.get(job.audio_key)
        if earlier:
            job.frames = folder.ours[earlier]["frames"]
            job.is_silent = folder.ours[earlier]["is_silent"]
        else:
            staged = folder.staged(job.audio_key)
            job.frames = len(staged["latents"])
            job.is_silent = bool(staged["is_silent"])
        if job.is_silent:
            warn(f"{inline(job.entry.name)}: it is silent; if that is a mistake, export it again")

        job.text = self.conditioner.fitted(job.text, job.seconds, inline(job.entry.name))
        job.text_key = self.text_key(job, job.text)
        # The genre is not encoded, so a file is not made again just because a tag now gives one.
        key_without_genre = self.text_key(job, dataclasses.replace(job.text, genre=""))
        job.is_current = folder.ours.get(job.name, {}).get("text") in (job.text_key, key_without_genre)
        if earlier and not job.is_current and not folder.is_staged(job.audio_key):
            self.stage_latents(job, stored_latents(folder.file(earlier)), job.is_silent)

    def encode_texts(self, jobs: list[Job]) -> None:
        qwen = self.conditioner.load_text_encoder()
        for job in with_progress(jobs, "Text", [1] * len(jobs)):
            self.folder.stage(job.text_key, self.conditioner.text_states(qwen, job.text, job.seconds))

    def write_songs(self, jobs: list[Job]) -> None:
        encoder, timbre = self.conditioner.load_encoder()
        for job in with_progress(jobs, "Conditions", [1] * len(jobs)):
            with left_out_if_bad(job):
                states = self.folder.staged(job.text_key)
                latents = self.folder.staged(job.audio_key)["latents"]
                condition = encoder(states["caption"], states["lyrics"], timbre).cpu()
                context = context_for(self.conditioner.silence, job.frames)
                self.folder.write_song(job.name, latents, context, condition, self.metadata(job))

    def metadata(self, job: Job) -> dict[str, Any]:
        """Under the official app's names, with the trigger word inside the caption as it has it."""
        path = job.entry.path
        metadata = dataclasses.asdict(job.text)
        del metadata["tag_position"]
        if self.vae:
            metadata |= {"filename": plain_name(path.name), "audio_path": plain_name(str(path))}
        else:
            stored = stored_metadata(path)
            metadata |= {key: str(stored[key]) for key in ("filename", "audio_path") if key in stored}
        if job.repeat:
            metadata["repeat"] = job.repeat
        return {
            **metadata,
            **self.about,
            "caption": job.text.final_caption(),
            "duration": job.seconds,
            "is_instrumental": job.text.lyrics == INSTRUMENTAL,
            "prepared": {
                "format_version": FORMAT_VERSION,
                "audio": job.audio_key,
                "text": job.text_key,
                "file": plain_name(str(path)),
                "frames": job.frames,
                "is_silent": job.is_silent,
                "sources": job.entry.sources,
            },
        }

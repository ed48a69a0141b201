"""Encoding songs: three passes, each with one model. The VAE, the text encoder, the condition encoder."""

import argparse
import contextlib
import dataclasses
import functools
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from ...checkpoint import file_digest
from ...data import plain_name
from ...decoder import FRAMES_PER_SECOND
from ...settings import InputError, RunError, inline, warn
from ..encoders.conditioning import Conditioner, release
from ..encoders.encoder import context_for
from ..encoders.parts import stamp
from ..encoders.vae import VAE_FILE, encode, load_half
from ..models import Source
from .audio import peak_of, read_audio, survey
from .cuts import song_id_of
from .jobs import Job, healthy, left_out_if_bad, with_progress
from .level import SILENT_PEAK, normalise
from .pieces import PieceReader
from .prompts import INSTRUMENTAL, SongText
from .stored import stored_latents, stored_metadata
from .tensor_folder import FORMAT_VERSION, TensorFolder, digest


class Preparation:
    def __init__(self, options: argparse.Namespace, conditioner: Conditioner, vae: Source | None) -> None:
        """Without a VAE, the songs are tensor files to repair."""
        self.options = options
        self.conditioner = conditioner
        self.vae = vae
        self.folder = TensorFolder(options.tensor_dir)
        self.staging = self.folder.staging
        self.recording_id = functools.cache(song_id_of)  # the tracks of a recording share one decoding
        self.recording_keys: dict[Path, str] = {}
        self.vae_stamp = stamp([vae.file(VAE_FILE)]) if vae else None
        self.text_stamp = conditioner.stamp()
        self.about = {"model": conditioner.model.name, "model_family": conditioner.model.config.family}

    def begin(self, jobs: list[Job]) -> None:
        for job in healthy(jobs):
            with left_out_if_bad(job):
                self.identify_audio(job)
        self.folder.begin()

    def encode(self, jobs: list[Job]) -> None:
        if unencoded := [job for job in healthy(jobs) if not self.has_latents(job)]:
            self.encode_audio(unencoded)
        for job in healthy(jobs):
            with left_out_if_bad(job):
                job.song_id = job.song_id or self.song_id(job)
                self.plan_text(job)
        if changed := [job for job in healthy(jobs) if not job.is_current]:
            release(self.conditioner.device)
            self.encode_texts(changed)
            release(self.conditioner.device)
            self.write_songs(changed)
        for job in healthy(jobs):
            if job.is_current and job.song_id != self.folder.song_ids[job.name]:
                self.folder.add_song_id(job.name, job.song_id)

    def finish(self, jobs: list[Job]) -> None:
        current = {job.name: job.recording_key for job in healthy(jobs)}
        audio_names = {plain_name(job.entry.path.name) for job in healthy(jobs)}
        self.folder.finish(current, audio_names, self.options.source, self.about)

    # The keys are stored in every prepared file. Whatever is added to one must leave it as it was for other songs.

    def recording_key(self, path: Path, channels: int) -> str:
        settings = [self.vae_stamp, self.options.max_duration, self.options.normalize]
        if channels > 2:  # older files hold only the first two channels
            settings.append("downmix")
        try:
            return digest(file_digest(path), *settings)
        except OSError as error:
            raise InputError(f"it cannot be opened ({error.strerror}); check it and its permissions") from error

    def identify_audio(self, job: Job) -> None:
        path = job.entry.path
        if path not in self.recording_keys:  # the pieces of a recording share one reading of it
            channels = 2
            if self.vae:
                found = survey(path, self.options.max_duration)
                job.frames = job.frames or int(found.seconds * FRAMES_PER_SECOND)
                channels = found.channels
            self.recording_keys[path] = self.recording_key(path, channels)
        job.recording_key = self.recording_keys[path]
        job.audio_key = digest(job.recording_key, job.piece.start, job.piece.end) if job.piece else job.recording_key
        self.folder.claim(job.name, path)

    def song_id(self, job: Job) -> str:
        if not self.vae:
            return str(stored_metadata(job.entry.path).get("song_id", ""))
        earlier = self.folder.name_with_audio.get(job.audio_key, "")
        return self.folder.song_ids.get(earlier) or song_id_of(job.entry.path)

    def text_key(self, job: Job, text: SongText) -> str:
        repeat = [job.repeat] if job.repeat else []
        return digest(job.audio_key, self.text_stamp, dataclasses.asdict(text), *repeat)

    def has_latents(self, job: Job) -> bool:
        return self.staging.has(job.audio_key) or job.audio_key in self.folder.name_with_audio

    def load_vae(self, vae: Source) -> Any:
        try:
            return load_half(vae, "encoder", self.conditioner.device)
        except InputError as error:  # work has begun, so this is a failed run
            raise RunError(str(error)) from error

    def encode_audio(self, jobs: list[Job]) -> None:
        encoder = self.load_vae(self.vae) if self.vae else None
        with contextlib.closing(PieceReader()) as pieces:
            for job in with_progress(jobs, "Audio", [job.frames or 1 for job in jobs]):
                if not self.has_latents(job):  # a copy of an earlier song has them by now
                    with left_out_if_bad(job):
                        self.make_latents(job, encoder, pieces)

    def make_latents(self, job: Job, encoder: Any, pieces: PieceReader) -> None:
        path = job.entry.path
        max_duration = self.options.max_duration
        if encoder is None:
            most_frames = round(max_duration * FRAMES_PER_SECOND) if max_duration else None
            self.stage_latents(job, stored_latents(path)[:most_frames], is_silent=False)
        else:
            audio = pieces.read(path, job.piece) if job.piece else read_audio(path, max_duration)
            audio = normalise(audio, self.options.normalize)
            self.stage_latents(job, encode(encoder, audio), is_silent=peak_of(audio) < SILENT_PEAK)

    def stage_latents(self, job: Job, latents: Tensor, is_silent: bool) -> None:
        if not latents.isfinite().all():
            raise InputError("its latents hold NaN or infinity; prepare it from a clean export of the song")
        self.staging.put(job.audio_key, {"latents": latents, "is_silent": torch.tensor(is_silent)})

    def plan_text(self, job: Job) -> None:
        """Decides whether the song's file has to be written, and if so has its latents staged."""
        folder = self.folder
        earlier = folder.name_with_audio.get(job.audio_key)
        if earlier:
            job.frames = folder.ours[earlier]["frames"]
            job.is_silent = folder.ours[earlier]["is_silent"]
        else:
            staged = self.staging.get(job.audio_key)
            job.frames = len(staged["latents"])
            job.is_silent = bool(staged["is_silent"])
        if job.is_silent:
            warn(f"{inline(job.entry.name)}: it is silent; if that is a mistake, export it again")

        job.text = self.conditioner.fitted(job.text, job.seconds, inline(job.entry.name))
        job.text_key = self.text_key(job, job.text)
        # The genre is not encoded, so a file is not made again just because a tag now gives one.
        key_without_genre = self.text_key(job, dataclasses.replace(job.text, genre=""))
        job.is_current = folder.ours.get(job.name, {}).get("text") in (job.text_key, key_without_genre)
        if earlier and not job.is_current and not self.staging.has(job.audio_key):
            self.stage_latents(job, stored_latents(folder.file(earlier)), job.is_silent)

    def encode_texts(self, jobs: list[Job]) -> None:
        qwen = self.conditioner.load_text_encoder()
        for job in with_progress(jobs, "Text", [1] * len(jobs)):
            self.staging.put(job.text_key, self.conditioner.text_states(qwen, job.text, job.seconds))

    def write_songs(self, jobs: list[Job]) -> None:
        encoder, timbre = self.conditioner.load_encoder()
        for job in with_progress(jobs, "Conditions", [1] * len(jobs)):
            with left_out_if_bad(job):
                states = self.staging.get(job.text_key)
                latents = self.staging.get(job.audio_key)["latents"]
                condition = encoder(states["caption"], states["lyrics"], timbre).cpu()
                context = context_for(self.conditioner.silence, job.frames)
                self.folder.write_song(job.name, latents, context, condition, self.metadata(job))

    def metadata(self, job: Job) -> dict[str, Any]:
        """Under the official app's names, with the trigger word inside the caption as it has it."""
        path = job.entry.path
        metadata = dataclasses.asdict(job.text)
        del metadata["tag_position"]
        if self.vae:
            metadata |= {"filename": PurePosixPath(job.entry.name).name, "audio_path": plain_name(str(path))}
        else:
            stored = stored_metadata(path)
            metadata |= {key: str(stored[key]) for key in ("filename", "audio_path", "recording_id") if key in stored}
        if job.repeat:
            metadata["repeat"] = job.repeat
        if job.song_id:
            metadata["song_id"] = job.song_id
        if job.piece and job.piece.is_of_a_track:
            metadata["recording_id"] = self.recording_id(path)
        return {
            **metadata,
            **self.about,
            "caption": job.text.final_caption(),
            "duration": job.seconds,
            "is_instrumental": job.text.lyrics == INSTRUMENTAL,
            "prepared": self.how_made(job),
        }

    def how_made(self, job: Job) -> dict[str, Any]:
        made = {
            "format_version": FORMAT_VERSION,
            "audio": job.audio_key,
            "text": job.text_key,
            "file": plain_name(str(job.entry.path)),
            "frames": job.frames,
            "is_silent": job.is_silent,
            "sources": job.entry.sources,
            "tag_position": job.text.tag_position,
        }
        if job.given_caption:
            made["given_caption"] = job.given_caption
        if job.piece:
            made |= {"recording": job.recording_key, "whole_name": job.piece.whole_name, "first_frame": job.piece.start}
        return made

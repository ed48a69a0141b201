"""Encoding songs in four passes, each with one model: the VAE, the audio tokenizer, and the two text encoders."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from ...checkpoint import file_digest
from ...data import normalize_name, stored_tensor, unpadded_tensors
from ...runtime import InputError, RunError, inline, progress_bar, say, warn
from ..encoders.conditioning import Conditioner, release
from ..encoders.encoder import ConditionEncoder, context_for
from ..encoders.hints import Hinter
from ..encoders.parts import stamp
from ..encoders.vae import VAE_FILE, encode, load_half
from ..models import Source
from .audio import Survey, peak_of, read_audio
from .jobs import Job, healthy
from .labels import group_songs, name_with_albums
from .level import SILENT_PEAK, normalise
from .pieces import PieceReader, frame_at, song_id_of
from .prompts import INSTRUMENTAL
from .sources import Settings
from .stored import part_of, stored_latents, stored_metadata
from .tensor_folder import FORMAT_VERSION, HINT_KEYS, Staging, TensorFolder, digest

KEPT_IN_A_REPAIR = ("filename", "audio_path", "song_id", "recording_id", "recording_seconds", "track")

# The audio and text keys are stored in every prepared file. What is added to one must leave it as it was for others.


def stamp_of_vae(vae: Source | None) -> str | None:
    return stamp([vae.file(VAE_FILE)]) if vae else None


def recording_key(path: Path, found: Survey, settings: Settings, vae_stamp: str | None) -> str:
    downmix = ["downmix"] if found.channels > 2 else []  # older files hold only the first two channels
    return digest(file_digest(path), vae_stamp, settings.max_duration or None, settings.normalize, *downmix)


class Preparation:
    """Without a VAE, the songs are tensor files. What a stopped command has staged is not encoded again."""

    def __init__(
        self,
        folder: TensorFolder,
        staging: Staging,
        conditioner: Conditioner,
        hinter: Hinter | None,
        vae: Source | None,
    ) -> None:
        self.folder = folder
        self.staging = staging
        self.conditioner = conditioner
        self.hinter = hinter
        self.vae = vae
        self.vae_stamp = stamp_of_vae(vae)
        self.text_stamp = conditioner.stamp()
        self.song_id_of = functools.cache(song_id_of)  # the tracks of a recording share one decoding
        self.name_with_audio = {made.get("audio"): name for name, made in folder.made.items()}
        self.about = {"model": conditioner.model.name, "model_family": conditioner.model.config.family}

    def run_pass(self, title: str, jobs: list[Job], load: Callable[[], Any], work: Callable[[Any, Job], None]) -> None:
        if not (jobs := healthy(jobs)):
            return
        try:
            model = load()
        except InputError as error:  # work has begun, so this is a failed run
            raise RunError(str(error)) from error
        bar = progress_bar(jobs, title, unit="song")
        for number, job in enumerate(bar, 1):
            if bar.disable:  # as in a log
                say(f"{title} {number} of {len(jobs)}: {inline(job.entry.name)}")
            with job.entry.left_out_if_bad():
                work(model, job)
        del model
        release(self.conditioner.device)

    def prepare(self, jobs: list[Job], staying: set[str]) -> None:
        """`staying` are the folder's other files, whose labels may change with these songs."""
        self.encode_audio(healthy(jobs))
        for job in healthy(jobs):
            with job.entry.left_out_if_bad():
                self.compare_with_file(job)
        labelled = {name: dict(self.folder.metadata[name]) for name in sorted(staying.intersection(self.folder.made))}
        labelled |= {job.name: job.metadata for job in healthy(jobs)}
        name_with_albums(list(labelled.values()))
        group_songs(list(labelled.values()))
        self.encode_rest(jobs)

        unchanged = [job for job in healthy(jobs) if job.is_current and not job.needs_hints]
        losing_hints = self.folder.hinted & {job.name for job in unchanged if not job.settings.hints}
        for name in [*sorted(staying.intersection(labelled)), *(job.name for job in unchanged)]:
            if name in losing_hints or labelled[name] != self.folder.metadata[name]:
                song = self.folder.load(name) | {"metadata": labelled[name]}
                dropped = HINT_KEYS if name in losing_hints else ()
                self.folder.save(name, {key: value for key, value in song.items() if key not in dropped})

    def encode_audio(self, jobs: list[Job]) -> None:
        keys: dict[Path, str] = {}  # the pieces of a recording share one reading of it
        for job in jobs:
            path = job.entry.path
            keys[path] = keys.get(path) or recording_key(path, job.recording, job.settings, self.vae_stamp)
            job.recording_key = keys[path]
            job.audio_key = digest(keys[path], job.piece.start, job.piece.end) if job.piece else keys[path]

        def load() -> Any:
            return load_half(self.vae, "encoder", self.conditioner.device) if self.vae else None

        with contextlib.closing(PieceReader()) as pieces:
            unencoded = [job for job in jobs if not self.has_latents(job)]
            self.run_pass("Audio", unencoded, load, functools.partial(self.stage_latents, pieces))

    def has_latents(self, job: Job) -> bool:
        return self.staging.has(job.audio_key) or job.audio_key in self.name_with_audio

    def stage_latents(self, pieces: PieceReader, encoder: Any, job: Job) -> None:
        if self.has_latents(job):  # it is a copy of an earlier song
            return
        path = job.entry.path
        is_silent = False
        if encoder is None:
            latents = stored_latents(path)[: frame_at(job.settings.max_duration) or None]
        else:
            audio = pieces.read(path, job.piece) if job.piece else read_audio(path, job.settings.max_duration)
            audio = normalise(audio, job.settings.normalize)
            is_silent = peak_of(audio) < SILENT_PEAK
            latents = encode(encoder, audio)
        if not latents.isfinite().all():
            raise InputError("its latents hold NaN or infinity; prepare it from a clean export of the song")
        self.staging.put(job.audio_key, {"latents": latents, "is_silent": torch.tensor(is_silent)})

    def compare_with_file(self, job: Job) -> None:
        """Decides what the song's file lacks. If it is to be replaced, its latents are staged first."""
        earlier = self.name_with_audio.get(job.audio_key, "")
        if earlier:
            job.frames = self.folder.made[earlier]["frames"]
            is_silent = self.folder.made[earlier]["is_silent"]
        else:
            staged = self.staging.get(job.audio_key)
            job.frames = len(staged["latents"])
            is_silent = bool(staged["is_silent"])
        if is_silent:
            warn(f"{inline(job.entry.name)}: it is silent; if that is a mistake, export it again")

        job.text = self.conditioner.fitted(job.text, job.seconds, inline(job.entry.name))
        fields = dataclasses.asdict(job.text)
        repeat = [job.repeat] if job.repeat else []
        job.text_key = digest(job.audio_key, self.text_stamp, fields, *repeat)
        # The genre is not encoded, so a file is not made again just because a tag now gives one.
        without_genre = digest(job.audio_key, self.text_stamp, fields | {"genre": ""}, *repeat)
        job.is_current = self.folder.made.get(job.name, {}).get("text") in (job.text_key, without_genre)
        job.needs_hints = bool(self.hinter and job.settings.hints)
        if job.is_current and job.name in self.folder.hinted:
            job.needs_hints = False
        if not job.is_current and not self.staging.has(job.audio_key):
            latents = stored_latents(self.folder.file(earlier))
            self.staging.put(job.audio_key, {"latents": latents, "is_silent": torch.tensor(is_silent)})
        job.metadata = self.metadata(job, self.folder.metadata.get(earlier, {}), is_silent)

    def metadata(self, job: Job, earlier: dict[str, Any], is_silent: bool) -> dict[str, Any]:
        """Under the official app's names, with the trigger word inside the caption as it has it."""
        path = job.entry.path
        piece = job.piece
        made = {
            "format_version": FORMAT_VERSION,
            "audio": job.audio_key,
            "text": job.text_key,
            "file": normalize_name(str(path)),
            "frames": job.frames,
            "recording_seconds": job.recording.seconds,
            "is_silent": is_silent,
            "sources": job.entry.sources,
            "tag_position": job.text.tag_position,
        }
        if job.entry.sources.get("caption") == "--caption":
            made["given_caption"] = job.settings.caption
        if piece:
            made |= {"recording": job.recording_key, "whole_name": job.whole_name, "track": piece.track}
        metadata = {name: value for name, value in dataclasses.asdict(job.text).items() if name != "tag_position"}
        metadata |= {"caption": job.text.final_caption(), "duration": job.seconds, **self.about, "prepared": made}
        metadata["is_instrumental"] = job.text.lyrics == INSTRUMENTAL
        if job.repeat:
            metadata["repeat"] = job.repeat
        if not self.vae:
            stored = stored_metadata(path)
            made |= {key: value for key, value in part_of(stored, "prepared").items() if key in KEPT_IN_A_REPAIR}
            return metadata | {key: str(stored[key]) for key in KEPT_IN_A_REPAIR if key in stored}
        metadata |= {"filename": PurePosixPath(job.entry.name).name, "audio_path": made["file"]}
        metadata["song_id"] = piece.song_id if piece else earlier.get("song_id") or self.song_id_of(path)
        if piece and piece.track:
            metadata["recording_id"] = earlier.get("recording_id") or self.song_id_of(path)
        return metadata

    def add_hints(self, jobs: list[Job]) -> None:
        """To the folder's own files, ours or another tool's. All else in them stays as it is, bit for bit."""
        for job in healthy(jobs):
            family = self.folder.metadata.get(job.name, {}).get("model_family", self.about["model_family"])
            job.is_current = True
            job.needs_hints = job.name not in self.folder.hinted
            job.audio_key = job.recording.fingerprint
            job.text_key = digest(job.audio_key, self.text_stamp, dataclasses.asdict(job.text))
            if family != self.about["model_family"]:
                job.entry.problem = f"it was prepared for another model; give --model one of the {family} family"
        self.encode_rest(jobs)

    def encode_rest(self, jobs: list[Job]) -> None:
        changed = [job for job in jobs if job.needs_hints or not job.is_current]
        if self.hinter:
            unhinted = [job for job in changed if job.needs_hints and not self.staging.has(self.hints_key(job))]
            self.run_pass("Hints", unhinted, self.hinter.load, self.stage_hints)
        unread = [job for job in changed if not self.staging.has(self.states_key(job))]
        self.run_pass("Text", unread, self.conditioner.load_text_encoder, self.stage_text)
        self.run_pass("Conditions", changed, self.conditioner.load_encoder, self.write_song)

    def hints_key(self, job: Job) -> str:
        return digest("hints", job.audio_key, self.text_stamp)

    def states_key(self, job: Job) -> str:
        return digest("states", job.text_key, job.needs_hints)

    def latents_of(self, job: Job) -> Tensor:
        return (
            stored_latents(self.folder.file(job.name)) if job.is_current else self.staging.get(job.audio_key)["latents"]
        )

    def stage_hints(self, network: Any, job: Job) -> None:
        self.staging.put(self.hints_key(job), {"context": network.context(self.latents_of(job))})

    def stage_text(self, qwen: Any, job: Job) -> None:
        states = self.conditioner.text_states(qwen, job.text, job.seconds)
        if job.needs_hints:
            states["hinted_caption"] = self.conditioner.text_states(qwen, job.text, job.seconds, hinted=True)["caption"]
        self.staging.put(self.states_key(job), states)

    def write_song(self, loaded: tuple[ConditionEncoder, Tensor], job: Job) -> None:
        encoder, timbre = loaded
        states = self.staging.get(self.states_key(job))
        condition = encoder(states["caption"], states["lyrics"], timbre).cpu()
        if job.is_current:
            song = self.folder.load(job.name)
        else:
            song = {
                "target_latents": self.latents_of(job),
                "attention_mask": torch.ones(job.frames),
                "encoder_hidden_states": condition,
                "encoder_attention_mask": torch.ones(len(condition), dtype=torch.bool),
                "context_latents": context_for(self.conditioner.silence, job.frames),
            }
        if job.metadata:
            song["metadata"] = job.metadata
        if job.needs_hints:
            context = self.staging.get(self.hints_key(job))["context"]
            is_live = stored_tensor(song, "attention_mask", 1).bool()
            song["hinted_context_latents"] = context.new_zeros(len(is_live), context.shape[1]).index_put(
                [is_live], context
            )
            rows = [condition[: -len(states["caption"])], encoder.caption_rows(states["hinted_caption"]).cpu()]
            song["hinted_encoder_hidden_states"] = torch.cat(rows)
            song["hinted_encoder_attention_mask"] = torch.ones(sum(map(len, rows)), dtype=torch.bool)
            unpadded_tensors(song, hinted=True)
        unpadded_tensors(song, condition.shape[1])  # refuses NaN and infinity
        self.folder.save(job.name, song)

"""Encoding songs in four passes, each with one model: the VAE, the audio tokenizer, and the two text encoders."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor

from ...data import normalize_name, stored_tensor, unpadded_tensors
from ...decoder import FRAMES_PER_SECOND
from ...runtime import InputError, RunError, inline, warn
from ...settings import without
from ..audio import SAMPLE_RATE, peak_of, read_audio
from ..encoders.conditioning import Conditioner, release
from ..encoders.encoder import ConditionEncoder, context_for
from ..encoders.hints import Hinter
from ..encoders.parts import stamp
from ..encoders.vae import VAE_FILE, encode, load_half
from ..level import SILENT_PEAK, normalise
from ..models import Source
from ..progress import with_progress
from ..song_text import INSTRUMENTAL, SongText
from .labels import group_songs, name_with_albums
from .pieces import PieceReader
from .song import Song, usable
from .tensor_folder import (
    FORMAT_VERSION,
    HINT_KEYS,
    Staging,
    TensorFolder,
    digest,
    part_of,
    stored_latents,
    stored_metadata,
)

KEPT_IN_A_REPAIR = ("filename", "audio_path", "song_id", "recording_id", "recording_seconds", "track")


@dataclass
class Job:
    """The work on one tensor file. Its two keys are stored in that file, and tell a later command what has changed."""

    song: Song
    text: SongText  # as it fits the prompt
    audio_key: str = ""  # changes with all that decides the latents
    text_key: str = ""  # and this with all that decides the tensors
    earlier: str = ""  # the name of a file that already has these latents
    metadata: dict[str, Any] = field(default_factory=dict)
    is_current: bool = False  # whether its file has the right tensors, hints aside
    needs_hints: bool = False

    @property
    def seconds(self) -> int:
        return self.song.frames // FRAMES_PER_SECOND


def still_good(jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if not job.song.problem]


def audio_key(song: Song, identity: str, vae_stamp: str | None) -> str:
    """Return the key of a song's latents. identity: its fingerprint, or in the releases' keys its file's digest."""
    downmix = ["downmix"] if song.recording.channels > 2 else []  # older files hold only the first two channels
    key = digest(identity, vae_stamp, song.flags.max_duration or None, song.flags.normalize, *downmix)
    return digest(key, song.piece.start, song.piece.end) if song.piece else key


class Encoder:
    """Makes the tensor files that are missing or out of date. What a stopped command has staged is used again."""

    def __init__(
        self,
        folder: TensorFolder,
        staging: Staging,
        conditioner: Conditioner,
        hinter: Hinter | None,
        vae: Source | None,
    ) -> None:
        """Without a VAE, the songs are tensor files."""
        self.folder = folder
        self.staging = staging
        self.conditioner = conditioner
        self.hinter = hinter
        self.vae = vae
        self.vae_stamp = stamp([vae.file(VAE_FILE)]) if vae else None
        self.text_stamp = conditioner.stamp()
        self.name_with_audio = {made.get("audio"): name for name, made in folder.made.items()}
        self.about = {"model": conditioner.model.name, "model_family": conditioner.model.config.family}

    def run_pass(self, title: str, jobs: list[Job], load: Callable[[], Any], work: Callable[[Any, Job], None]) -> None:
        if not (jobs := still_good(jobs)):
            return
        try:
            model = load()
        except InputError as error:  # work has begun, so this is a failed run
            raise RunError(str(error)) from error
        for job in with_progress(jobs, title, lambda job: job.song.name):
            with job.song.left_out_if_bad():
                work(model, job)
        del model
        release(self.conditioner.device)

    def prepare(self, songs: list[Song], staying: set[str]) -> list[Job]:
        """Bring the songs' files up to date. staying: the folder's other files, whose labels may change with them."""
        jobs = [Job(song, song.description.text) for song in usable(songs)]
        self.encode_audio(jobs)
        for job in still_good(jobs):
            with job.song.left_out_if_bad():
                self.compare_with_file(job)
        labelled = {name: dict(self.folder.metadata[name]) for name in sorted(staying.intersection(self.folder.made))}
        labelled |= {job.song.tensor_name: job.metadata for job in still_good(jobs)}
        name_with_albums(list(labelled.values()))
        group_songs(list(labelled.values()))
        self.encode_rest(jobs)

        unchanged = [job.song for job in still_good(jobs) if job.is_current and not job.needs_hints]
        losing_hints = self.folder.hinted & {song.tensor_name for song in unchanged if not song.flags.hints}
        for name in [*sorted(staying.intersection(labelled)), *(song.tensor_name for song in unchanged)]:
            if name in losing_hints or labelled[name] != self.folder.metadata[name]:
                stored = self.folder.load(name) | {"metadata": labelled[name]}
                self.folder.save(name, without(stored, HINT_KEYS if name in losing_hints else ()))
        return jobs

    def encode_audio(self, jobs: list[Job]) -> None:
        for job in jobs:
            song = job.song
            job.audio_key = audio_key(song, song.recording.fingerprint, self.vae_stamp)
            keys = [job.audio_key, audio_key(song, song.file_digest, self.vae_stamp)]
            if self.folder.made.get(song.tensor_name, {}).get("audio") in keys:
                job.earlier = song.tensor_name
            else:
                job.earlier = next((self.name_with_audio[key] for key in keys if key in self.name_with_audio), "")

        def load() -> Any:
            return load_half(self.vae, "encoder", self.conditioner.device) if self.vae else None

        with contextlib.closing(PieceReader()) as pieces:
            unencoded = [job for job in jobs if not (job.earlier or self.staging.has(job.audio_key))]
            self.run_pass("Audio", unencoded, load, functools.partial(self.stage_latents, pieces))

    def stage_latents(self, pieces: PieceReader, encoder: Any, job: Job) -> None:
        if self.staging.has(job.audio_key):  # it is a copy of an earlier song
            return
        song = job.song
        is_silent = False
        if encoder is None:
            latents = stored_latents(song.path)[: song.frames]
        else:
            audio = pieces.read(song.path, song.piece) if song.piece else read_audio(song.path, song.flags.max_duration)
            audio = normalise(audio, song.flags.normalize)
            is_silent = peak_of(audio) < SILENT_PEAK
            latents = encode(encoder, audio)
        if not latents.isfinite().all():
            raise InputError("its latents hold NaN or infinity; prepare it from a clean export of the song")
        self.staging.put(job.audio_key, {"latents": latents, "is_silent": torch.tensor(is_silent)})

    def text_key(self, job: Job, audio_key: str, **changes: str) -> str:
        repeat = [job.song.description.repeat] if job.song.description.repeat else []
        return digest(audio_key, self.text_stamp, dataclasses.asdict(job.text) | changes, *repeat)

    def compare_with_file(self, job: Job) -> None:
        """Decide what the song's file lacks. If that is to be replaced, its latents are staged first."""
        song = job.song
        made = self.folder.made.get(job.earlier, {})
        is_silent = made["is_silent"] if made else bool(self.staging.get(job.audio_key)["is_silent"])
        song.encoded_frames = made["frames"] if made else len(self.staging.get(job.audio_key)["latents"])
        if is_silent:
            warn(f"{inline(song.name)}: it is silent; if that is a mistake, export it again")
        job.text = self.conditioner.fitted(job.text, job.seconds, inline(song.name))
        job.text_key = self.text_key(job, job.audio_key)
        # The genre is not encoded, so a file is not made again just because a tag now gives one.
        has_text = made and made.get("text") in (
            self.text_key(job, made["audio"]),
            self.text_key(job, made["audio"], genre=""),
        )
        if has_text and not self.folder.file(song.tensor_name).exists():  # the song has a new name
            self.folder.copy(job.earlier, song.tensor_name)
            job.earlier = song.tensor_name
        job.is_current = bool(has_text) and job.earlier == song.tensor_name
        has_hints = job.is_current and song.tensor_name in self.folder.hinted
        job.needs_hints = bool(self.hinter and song.flags.hints and not has_hints)
        if not job.is_current and not self.staging.has(job.audio_key):
            latents = stored_latents(self.folder.file(job.earlier))
            self.staging.put(job.audio_key, {"latents": latents, "is_silent": torch.tensor(is_silent)})
        job.metadata = self.metadata(job, is_silent)

    def metadata(self, job: Job, is_silent: bool) -> dict[str, Any]:
        """Return a file's metadata under the official app's names. Like that app, it has the trigger in the caption."""
        song = job.song
        piece = song.piece
        made = {
            "format_version": FORMAT_VERSION,
            "audio": job.audio_key,
            "text": job.text_key,
            "file": normalize_name(str(song.path)),
            "frames": song.frames,
            "recording_seconds": song.recording.samples / SAMPLE_RATE,
            "is_silent": is_silent,
            "sources": song.description.origins,
            "tag_position": job.text.tag_position,
        }
        if song.description.origins.get("caption") == "--caption":
            made["given_caption"] = song.flags.caption
        if piece:
            made |= {"whole_name": song.whole_name, "track": piece.track}
        metadata = without(dataclasses.asdict(job.text), ["tag_position"])
        metadata |= {"caption": job.text.final_caption(), "duration": job.seconds, **self.about, "prepared": made}
        metadata["is_instrumental"] = job.text.lyrics == INSTRUMENTAL
        if song.description.repeat:
            metadata["repeat"] = song.description.repeat
        if not self.vae:
            stored = stored_metadata(song.path)
            made |= {key: value for key, value in part_of(stored, "prepared").items() if key in KEPT_IN_A_REPAIR}
            return metadata | {key: str(stored[key]) for key in KEPT_IN_A_REPAIR if key in stored}
        metadata |= {"filename": PurePosixPath(song.name).name, "audio_path": made["file"]}
        metadata["song_id"] = piece.song_id if piece else song.recording.fingerprint
        if piece and piece.track:
            metadata["recording_id"] = song.recording.fingerprint
        return metadata

    def add_hints(self, songs: list[Song]) -> list[Job]:
        """Add hints to the folder's own files, ours or another tool's. All else in them stays, bit for bit."""
        jobs = []
        for song in usable(songs):
            job = Job(song, song.description.text, song.recording.fingerprint, is_current=True)
            job.needs_hints = song.tensor_name not in self.folder.hinted
            job.text_key = self.text_key(job, job.audio_key)
            family = self.folder.metadata.get(song.tensor_name, {}).get("model_family", self.about["model_family"])
            if family != self.about["model_family"]:
                song.problem = InputError(f"it was prepared for another model; give --model one of the {family} family")
            jobs.append(job)
        self.encode_rest(jobs)
        return jobs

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
            stored_latents(self.folder.file(job.song.tensor_name))
            if job.is_current
            else self.staging.get(job.audio_key)["latents"]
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
            stored = self.folder.load(job.song.tensor_name)
        else:
            stored = {
                "target_latents": self.latents_of(job),
                "attention_mask": torch.ones(job.song.frames),
                "encoder_hidden_states": condition,
                "encoder_attention_mask": torch.ones(len(condition), dtype=torch.bool),
                "context_latents": context_for(self.conditioner.silence, job.song.frames),
            }
        if job.metadata:
            stored["metadata"] = job.metadata
        if job.needs_hints:
            context = self.staging.get(self.hints_key(job))["context"]
            is_live = stored_tensor(stored, "attention_mask", 1).bool()
            stored["hinted_context_latents"] = context.new_zeros(len(is_live), context.shape[1]).index_put(
                [is_live], context
            )
            rows = [condition[: -len(states["caption"])], encoder.caption_rows(states["hinted_caption"]).cpu()]
            stored["hinted_encoder_hidden_states"] = torch.cat(rows)
            stored["hinted_encoder_attention_mask"] = torch.ones(sum(map(len, rows)), dtype=torch.bool)
            unpadded_tensors(stored, hinted=True)
        unpadded_tensors(stored, condition.shape[1])  # refuses NaN and infinity
        self.folder.save(job.song.tensor_name, stored)

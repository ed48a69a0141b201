"""Turns a folder of songs into training tensors. Given a tensor folder, rebuilds its conditioning in a new one."""

import argparse
import dataclasses
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...base_model import Source, find_model
from ...console import InputError, RunError, listing, progress_bar, say, warn
from ...data import AUDIO_SUFFIXES, load_pickle, metadata_of, plain_name, song_paths, stored_tensor, tensor_files_in
from ...decoder import FRAMES_PER_SECOND, LATENT_CHANNELS
from ...device import choose_device, is_out_of_memory
from ...files import file_digest, locked
from ..arguments import add_device_flag, add_encoding_flag, add_model_flags, command_parser, number, user_path
from ..encoders.conditioning import Conditioner, release
from ..encoders.encoder import context_for
from ..encoders.parts import VAE_FOLDER, find_part, require_audio_extra, stamp
from ..encoders.vae import VAE_FILE, encode, load_half
from .audio import SILENT_PEAK, normalised, read_audio
from .prompts import INSTRUMENTAL, TAG_POSITIONS, SongText, song_text
from .sidecars import Entry, known_fields, read_song_folder
from .tensor_folder import FORMAT_VERSION, TensorFolder, digest, tensor_name


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = command_parser("prepare", __doc__)
    add = parser.add_argument
    add("source", metavar="AUDIO_DIR", type=user_path, help="the songs, or tensors to repair")
    add("--tensor-dir", type=user_path, required=True, help="the folder to write")
    add_model_flags(parser, "turbo")
    add("--dataset-json", type=user_path, help="the official app's dataset file; it decides which songs count")
    add("--trigger", help="a word that is added to every caption")
    add("--tag-position", choices=TAG_POSITIONS, help="where the trigger word goes (default: prepend)")
    add("--max-duration", type=number(float, least=1), help="keep only so many seconds of each song")
    add("--normalize", choices=["none", "peak", "loudness"], default="none", help="to -1 dBFS, or to -14 LUFS")
    add_encoding_flag(parser)
    add_device_flag(parser)
    return parser.parse_args(arguments)


@dataclass
class Job:
    entry: Entry
    name: str  # of its tensor file
    text: SongText = SongText()
    frames: int = 0
    audio_key: str = ""  # changes with all that decides the latents
    text_key: str = ""  # and this with all that decides the file
    is_silent: bool = False
    is_current: bool = False

    @property
    def seconds(self) -> int:
        return self.frames // FRAMES_PER_SECOND


def stored_latents(path: Path) -> Tensor:
    """Whatever state the rest of the file is in."""
    stored = load_pickle(path)
    latents, mask = stored_tensor(stored, "target_latents", 2), stored_tensor(stored, "attention_mask", 1)
    if latents.shape != (len(mask), LATENT_CHANNELS) or not mask.any():
        raise InputError("its latents are misshapen or all masked; prepare it from the song")
    return latents.float()[mask.bool()]


def stored_entry(path: Path) -> Entry:
    entry = Entry(path, plain_name(path.name))
    try:
        stored = load_pickle(path)
        metadata = metadata_of(stored) if isinstance(stored, dict) else {}
        if not metadata.keys() & {"caption", "lyrics", "custom_tag", "genre"}:
            raise InputError("it stores no caption or lyrics to rebuild from; prepare it from the song")
        entry.fields = known_fields(((str(key), value) for key, value in metadata.items()), path)
        entry.fields.pop("is_instrumental", None)  # some tools store true for every song
        entry.fields["origin"] = {key: str(metadata[key]) for key in ("filename", "audio_path") if key in metadata}
    except InputError as error:
        entry.problem = str(error)
    return entry


def find_jobs(options: argparse.Namespace) -> tuple[list[Job], bool]:
    """The songs, and whether they are tensors to repair."""
    source = options.source
    if not source.is_dir():
        raise InputError(f"{source} is not a folder; name the folder that holds the songs")
    if entries := read_song_folder(source, options.dataset_json, options.encoding):
        stems = Counter(entry.path.with_suffix("") for entry in entries if not entry.problem)
        if twins := [entry.name for entry in entries if not entry.problem and stems[entry.path.with_suffix("")] > 1]:
            warn(f"{listing(twins)} differ only in format, and each counts as a song; move copies out of the folder")
        return [Job(entry, tensor_name(entry.name)) for entry in entries], False
    if not tensor_files_in(source):
        raise InputError(f"{source} holds no songs ({' '.join(AUDIO_SUFFIXES)}) and no tensors; name another folder")
    if source.resolve() == options.tensor_dir.resolve():
        raise InputError(f"{source} is repaired into a new folder, and left as it is; give another --tensor-dir")
    if options.normalize != "none":
        raise InputError(f"{source} holds tensors, and --normalize needs the audio; leave it out")
    return [Job(entry, entry.name) for entry in map(stored_entry, song_paths(source))], True


def described(entry: Entry, options: argparse.Namespace) -> SongText:
    chosen = {"custom_tag": options.trigger, "tag_position": options.tag_position}
    if (old := entry.fields.get("custom_tag")) and any(chosen.values()):  # the app stores it inside the caption too
        entry.fields["caption"] = str(entry.fields.get("caption", "")).removeprefix(f"{old}, ").removesuffix(f", {old}")
    text, doubts = song_text(entry.fields | {name: value for name, value in chosen.items() if value})
    doubts = [f"{doubt}. It is left out" for doubt in doubts]
    if not text.caption and text.tag_position != "replace":
        text = dataclasses.replace(text, caption=text.genre)
        instead = "its genre stands in" if text.genre else f"write one in {entry.path.stem}.caption.txt"
        doubts.append(f"it has no caption; {instead}")
    if str(entry.fields.get("is_instrumental")).lower() in ("true", "yes", "1") and text.lyrics != INSTRUMENTAL:
        doubts.append("it is marked as instrumental but has lyrics; the lyrics are used")
    for doubt in doubts:
        warn(f"{entry.name}: {doubt}")
    return text


class Preparation:
    """Three passes over the songs, each with one model: the VAE, the text encoder, the condition encoder."""

    def __init__(self, options: argparse.Namespace, conditioner: Conditioner, vae: Source | None) -> None:
        self.options, self.conditioner, self.vae, self.device = options, conditioner, vae, conditioner.device
        self.folder = TensorFolder(options.tensor_dir)
        self.audio_settings = vae and stamp([vae.file(VAE_FILE)]), options.max_duration, options.normalize
        self.text_settings = conditioner.stamp()
        self.about = {"model": conditioner.model.name, "model_family": conditioner.model.config.family}

    @cached_property
    def vae_encoder(self) -> Any:
        assert self.vae
        try:
            return load_half(self.vae, "encoder", self.device)
        except InputError as error:  # no fault of the song's, so it must not pass for one
            raise RunError(str(error)) from error

    def new_latents(self, job: Job) -> dict[str, Tensor]:
        if not self.vae:
            most = self.options.max_duration and round(self.options.max_duration * FRAMES_PER_SECOND)
            return {"latents": stored_latents(job.entry.path)[:most], "is_silent": torch.tensor(False)}
        audio = normalised(read_audio(job.entry.path, self.options.max_duration), self.options.normalize)
        return {"latents": encode(self.vae_encoder, audio), "is_silent": audio.abs().max() < SILENT_PEAK}

    def plan(self, job: Job) -> None:
        """Finds or makes the song's latents, and decides whether its file has to be written."""
        folder, path = self.folder, job.entry.path
        try:
            job.audio_key = digest(file_digest(path), *self.audio_settings)
        except OSError as error:
            raise InputError(f"it cannot be opened ({error.strerror}); check it and its permissions") from error
        made = folder.claim(job.name, path)
        if made.get("audio") == job.audio_key:
            job.frames, job.is_silent = made["frames"], made["is_silent"]
        else:
            self.stage_latents(job)
        job.text = self.conditioner.fitted(described(job.entry, self.options), job.seconds, job.entry.name)
        job.text_key = digest(job.audio_key, self.text_settings, dataclasses.asdict(job.text))
        job.is_current = made.get("text") == job.text_key
        if not job.is_current:
            self.stage_latents(job)
        if job.is_silent:
            warn(f"{job.entry.name}: it is silent; if that is a mistake, export it again")
        caption = " ".join(job.text.final_caption().split())
        facts = [f"{job.seconds} s", "instrumental" if job.text.lyrics == INSTRUMENTAL else "with lyrics"]
        say(f"{job.entry.name} ({', '.join(facts + ['unchanged'] * job.is_current)}): {caption or '(no caption)'}")

    def stage_latents(self, job: Job) -> None:
        folder = self.folder
        if not folder.is_staged(job.audio_key):
            if earlier := folder.with_audio.get(job.audio_key):
                was_silent = folder.ours[plain_name(earlier.name)]["is_silent"]
                tensors = {"latents": stored_latents(earlier), "is_silent": torch.tensor(was_silent)}
            else:
                tensors = self.new_latents(job)
            if not tensors["latents"].isfinite().all():
                raise InputError("its latents hold NaN or infinity; prepare it from a clean export of the song")
            folder.stage(job.audio_key, tensors)
        staged = folder.staged(job.audio_key)
        job.frames, job.is_silent = len(staged["latents"]), bool(staged["is_silent"])

    def metadata(self, job: Job) -> dict[str, Any]:
        """Under the official app's names, with the trigger word inside the caption as it has it."""
        file = plain_name(str(job.entry.path))
        made = {"format_version": FORMAT_VERSION, "audio": job.audio_key, "text": job.text_key, "file": file}
        made |= {"frames": job.frames, "is_silent": job.is_silent}
        return {
            **{name: value for name, value in dataclasses.asdict(job.text).items() if name != "tag_position"},
            **job.entry.fields.get("origin", {"filename": plain_name(job.entry.path.name), "audio_path": file}),
            **self.about,
            "caption": job.text.final_caption(),
            "duration": job.seconds,
            "is_instrumental": job.text.lyrics == INSTRUMENTAL,
            "prepared": made,
        }

    def encode_texts(self, jobs: list[Job]) -> None:
        qwen = self.conditioner.load_text_encoder()
        for job in progress_bar(jobs, "Text"):
            self.folder.stage(job.text_key, self.conditioner.text_states(qwen, job.text, job.seconds))

    def write_songs(self, jobs: list[Job]) -> None:
        encoder, timbre = self.conditioner.load_encoder()

        def write(job: Job) -> None:
            states, latents = self.folder.staged(job.text_key), self.folder.staged(job.audio_key)["latents"]
            condition = encoder(states["caption"], states["lyrics"], timbre).cpu()
            context = context_for(self.conditioner.silence, job.frames)
            self.folder.write_song(job.name, latents, context, condition, self.metadata(job))

        for_each(jobs, "Conditions", write)

    def run(self, jobs: list[Job]) -> None:
        for_each(jobs, "Audio", self.plan)
        vars(self).pop("vae_encoder", None)
        if changed := [job for job in jobs if not (job.is_current or job.entry.problem)]:
            for one_pass in (self.encode_texts, self.write_songs):
                release(self.device)
                one_pass(changed)
        self.folder.finish(
            {job.name: job.audio_key for job in jobs if not job.entry.problem}, self.options.source, self.about
        )


def for_each(jobs: list[Job], description: str, action: Callable[[Job], None]) -> None:
    for job in progress_bar([job for job in jobs if not job.entry.problem], description):
        try:
            action(job)
        except InputError as error:
            job.entry.problem = str(error)


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    require_audio_extra("prepare")
    jobs, repairing = find_jobs(options)
    model = find_model(options.model, options.checkpoint_dir)
    conditioner = Conditioner(model, options.checkpoint_dir, choose_device(options.device))
    vae = None if repairing else find_part(VAE_FOLDER, options.checkpoint_dir, model)
    say(f"{'Repairing' if repairing else 'Preparing'} {len(jobs)} songs for {model} on {conditioner.device}, in fp32")
    try:
        with locked(options.tensor_dir):
            Preparation(options, conditioner, vae).run(jobs)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError("out of memory; close other programs, or add --device cpu. Encoded audio is kept") from error
    failed = [f"{job.entry.name}: {job.entry.problem}" for job in jobs if job.entry.problem]
    unchanged = sum(job.is_current for job in jobs)
    say(f"{len(jobs) - len(failed)} songs are ready in {options.tensor_dir} ({unchanged} unchanged)")
    if failed:
        raise RunError("\n  ".join([f"{len(failed)} of {len(jobs)} songs were left out:", *failed]))
    return 0

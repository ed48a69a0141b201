"""Adding hints to tensor files, ours or another tool's. All else in a file stays as it is, bit for bit."""

import contextlib
import dataclasses
import zlib
from pathlib import Path

import torch
from torch import Tensor

from ...checkpoint import remove, write_json
from ...data import live_values, load_pickle, metadata_of, plain_name, stored_tensor
from ...settings import InputError, inline, listing, read_json, warn
from ..encoders.conditioning import Conditioner, release
from ..encoders.hints import Hinter
from .jobs import Job, healthy, left_out_if_bad, with_progress
from .prompts import TEXT_FIELDS, SongText, song_text
from .record import Entry
from .remembered import position_in
from .stored import STORED, latents_fingerprint, part_of, stored_latents, stored_metadata, without_appended
from .tensor_folder import FORMAT_VERSION, Staging, counted_files, digest, files_by_name, save_song, song_to_amend

HINT_KEYS = ("hinted_context_latents", "hinted_encoder_hidden_states", "hinted_encoder_attention_mask")
RECORD_FILE = ".hints"  # what each song's hints were made from. Without it they are only made again
STAGING_FOLDER = ".hints-unfinished"


def stored_hints(path: Path) -> dict[str, Tensor]:
    stored = load_pickle(path)
    keys = HINT_KEYS if isinstance(stored, dict) else ()
    return {key: stored[key] for key in keys if isinstance(stored.get(key), Tensor)}


def folder_has_hints(folder: Path) -> bool:
    for path in counted_files(folder):
        with contextlib.suppress(InputError):  # a damaged file is made again
            if stored_hints(path):
                return True
    return (folder / RECORD_FILE).is_file()


def checksum(values: Tensor) -> int:
    return zlib.crc32(values.detach().to_dense().float().contiguous().numpy().data)


def stored_job(path: Path) -> Job:
    """A tensor file as a song that only gains hints. Its text is not cleaned, so that both conditions agree."""
    job = Job(Entry(path, plain_name(path.name)), plain_name(path.name), SongText(), is_current=True)
    with left_out_if_bad(job):
        job.frames = len(stored_latents(path))
        metadata = stored_metadata(path)
        if missing := [name for name in ("caption", "lyrics") if not isinstance(metadata.get(name), str)]:
            raise InputError(
                f"it stores no {' or '.join(missing)}, which the instruction for hints is encoded with; "
                "run `prepare` with --hints on the song's audio, into a new --tensor-dir"
            )
        text, doubts = song_text(metadata)
        for doubt in doubts:
            warn(f"{inline(job.name)}: {doubt}. It is left out")
        position = position_in(metadata, text.custom_tag) or "prepend"
        # Set apart, a trigger word at the end outlasts a caption that has to be shortened.
        caption = without_appended(text.caption, text.custom_tag) if position == "append" else text.caption
        job.text = dataclasses.replace(text, caption=caption, tag_position=position)
        job.entry.sources = dict.fromkeys(TEXT_FIELDS, STORED)
    return job


class Hinting:
    """Three passes, each with one model: the text encoder, the condition encoder, the audio tokenizer."""

    def __init__(self, folder: Path, conditioner: Conditioner) -> None:
        self.folder = folder
        self.conditioner = conditioner
        self.hinter = Hinter(conditioner)
        self.stamp = digest(conditioner.stamp(), self.hinter.stamp())
        self.staging = Staging(folder / STAGING_FOLDER)
        self.files: dict[str, Path] = {}
        self.record: dict[str, str] = {}

    def begin(self) -> None:
        """Writes the record first, so that a stopped command that has replaced every file leaves a sign of hints."""
        with contextlib.suppress(InputError):
            self.record = part_of(read_json(self.folder / RECORD_FILE), "songs")
        self.write_record()

    def write_record(self) -> None:
        write_json(self.folder / RECORD_FILE, {"format_version": FORMAT_VERSION, "songs": self.record})

    def add(self, jobs: list[Job]) -> None:
        self.files = files_by_name(self.folder)
        self.check_model(jobs)
        if lacking := [job for job in healthy(jobs) if self.record.get(job.name) != self.key(job)]:
            for encode in (self.encode_texts, self.encode_conditions, self.write_hints):
                release(self.conditioner.device)
                encode(healthy(lacking))
            self.write_record()
        remove(self.staging.path)

    def check_model(self, jobs: list[Job]) -> None:
        config = self.conditioner.model.config
        others = []
        for job in healthy(jobs):
            with left_out_if_bad(job):
                stored = load_pickle(self.files[job.name])
                live_values(stored, "encoder_hidden_states", "encoder_attention_mask", config.condition_width)
                if metadata_of(stored).get("model_family", config.family) != config.family:
                    others.append(job.entry.name)
        if others:
            warn(
                f"{listing(others)} were prepared for another model, and only their hints are for this "
                f"{config.family} one; to redo the rest too, give another --tensor-dir"
            )

    def key(self, job: Job) -> str:
        """Changes with all that decides a song's hints, and with the hints that its file holds."""
        path = self.files[job.name]
        prompts = [job.text.caption_prompt(job.seconds, hinted=True), job.text.lyric_prompt()]
        held = {key: [values.shape, checksum(values)] for key, values in stored_hints(path).items()}
        return digest(self.stamp, prompts, latents_fingerprint(path), held)

    def encode_texts(self, jobs: list[Job]) -> None:
        qwen = self.conditioner.load_text_encoder()
        for job in with_progress(jobs, "Text for hints", [1] * len(jobs)):
            with left_out_if_bad(job):
                self.staging.put(job.name, self.conditioner.text_states(qwen, job.text, job.seconds, hinted=True))

    def encode_conditions(self, jobs: list[Job]) -> None:
        encoder, timbre = self.conditioner.load_encoder()
        for job in with_progress(jobs, "Conditions for hints", [1] * len(jobs)):
            states = self.staging.get(job.name)
            self.staging.put(job.name, {"condition": encoder(states["caption"], states["lyrics"], timbre).cpu()})

    def write_hints(self, jobs: list[Job]) -> None:
        network = self.hinter.load()
        for job in with_progress(jobs, "Hints", [job.frames for job in jobs]):
            with left_out_if_bad(job):
                context = network.context(stored_latents(self.files[job.name]))
                self.write_song(job, context, self.staging.get(job.name)["condition"])
                self.record[job.name] = self.key(job)
                job.is_current = False

    def write_song(self, job: Job, context: Tensor, condition: Tensor) -> None:
        """context: [live frames, 128]. It is stored under the file's own mask."""
        song = song_to_amend(self.files[job.name])
        is_live = stored_tensor(song, "attention_mask", 1).bool()
        padded = context.new_zeros(len(is_live), context.shape[1])
        padded[is_live] = context
        song["hinted_context_latents"] = padded
        song["hinted_encoder_hidden_states"] = condition.clone()
        song["hinted_encoder_attention_mask"] = torch.ones(len(condition), dtype=torch.bool)
        live_values(song, "hinted_encoder_hidden_states", "hinted_encoder_attention_mask", None)  # refuses NaN
        save_song(self.files[job.name], song)

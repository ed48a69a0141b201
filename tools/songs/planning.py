"""From the folder that `prepare` is given to the songs that it will make, before any model loads."""

import argparse
import contextlib
import dataclasses
import functools
import os
import shlex
from collections import Counter
from pathlib import Path, PurePosixPath

from ...data import UNFINISHED_PREPARE, is_tensor_file, normalize_name, song_paths, tensor_files_in
from ...decoder import FRAMES_PER_SECOND, VARIANTS
from ...runtime import InputError, inline, listing, say, warn
from ..encoders.parts import VAE_FOLDER, find_part
from ..models import find_model
from .adoption import adopt, recognise_gone, recover_level, usual_trigger
from .audio import SAMPLES_A_FRAME, Survey, check_length, survey
from .cues import Sheet, sheets_of
from .jobs import Job, healthy
from .lists import DatasetFile
from .pieces import cut
from .preparation import stamp_of_vae
from .prompts import SongText
from .record import Entry, Notes, folded
from .sidecars import Reading, read_songs
from .song_folder import files_in
from .sources import KnownSong, Settings, SongSource, follow_moves, innermost, read_sources
from .stored import latents_fingerprint, stored_entry, stored_latents
from .tensor_folder import TensorFolder, tensor_name
from .texts import apply_genre_ratio, text_for

LONGEST_GENERATED_SECONDS = 600
UNREAD = Survey(0, 2, "")


def survey_song(path: Path) -> Survey:
    if is_tensor_file(path):
        return Survey(len(stored_latents(path)) / FRAMES_PER_SECOND, 2, latents_fingerprint(path)[:32])
    return survey(path)


def given_settings(options: argparse.Namespace) -> dict[str, object]:
    given = {name: getattr(options, name) for name in vars(Settings()) if getattr(options, name) is not None}
    model = options.model or ""
    if model.lower().replace("_", "-") not in VARIANTS and model and os.path.exists(os.path.expanduser(model)):
        given["model"] = os.path.abspath(os.path.expanduser(model))  # a later command may start in another folder
    return given


def as_flags(settings: dict[str, object]) -> str:
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if value is False or (name, value) == ("trigger", ""):
            flags.append(f"--no-{flag}")
        else:
            flags.append(f"--{flag} {value:g}" if isinstance(value, float) else f"--{flag} {shlex.quote(str(value))}")
    return " ".join(flags)


def warn_of_twins(entries: list[Entry]) -> None:
    stems = Counter(entry.path.with_suffix("") for entry in entries)
    if twins := [entry.name for entry in entries if stems[entry.path.with_suffix("")] > 1]:
        warn(f"{listing(twins)} differ only in format, and each counts as a song; move copies out of the folder")


def jobs_named(jobs: list[Job], name: str) -> list[Job]:
    """By its path within the folder, else by its file's name, else by that without the suffix. In any letter case."""
    wanted = folded(name.replace("\\", "/"))
    for part in (str, lambda path: path.name, lambda path: path.stem, lambda path: str(path.with_suffix(""))):
        if found := [job for job in jobs if folded(part(PurePosixPath(job.entry.name))) == wanted]:
            return found
    return []


class Plan:
    """The songs of one command, and the tensor folder's sources as they will be after it. It writes nothing."""

    def __init__(self, options: argparse.Namespace, writes: bool) -> None:
        self.options = options
        self.writes = writes
        self.root = Path(os.path.abspath(options.source))
        self.survey = functools.cache(survey_song)
        self.files_in = functools.cache(files_in)
        self.dataset = functools.cache(lambda path, code_page: DatasetFile(Path(path), code_page) if path else None)
        self.folder = TensorFolder(options.tensor_dir)
        self.sources = read_sources(options.tensor_dir) if options.tensor_dir else []
        self.as_read = repr(self.sources)
        self.main = self.find_sources()
        self.covered = [source for source in self.sources if source.path.is_relative_to(self.root)]
        self.others = [source for source in self.sources if not source.path.is_relative_to(self.root)]
        self.earlier_files = {name for source in self.covered for name in source.files}
        for source in self.covered:
            self.apply_flags(source)
        for source in self.covered:  # one command loads one model
            source.settings.model = self.main.settings.model
        self.sheets: dict[Path, Sheet] = {}
        self.jobs = self.jobs_for(self.read_entries())
        self.take_over_songs()
        self.record = self.name_files()
        self.jobs = self.cut_jobs()

    def songs_in(self, folder: Path) -> list[Path]:
        """Its audio files, or else its tensor files."""
        return self.files_in(folder).songs or (sorted(tensor_files_in(folder)) if folder.is_dir() else [])

    def surveys_in(self, folder: Path) -> dict[Path, Survey]:
        surveys = {}
        for path in self.songs_in(folder):
            with contextlib.suppress(InputError):  # it is named when it is read
                surveys[path] = self.survey(path)
        return surveys

    def audio_in(self, folder: Path) -> dict[Path, str]:
        return {path: found.fingerprint for path, found in self.surveys_in(folder).items()}

    def find_sources(self) -> SongSource:
        """Returns that of the folder itself. A new one starts with the model, hints and trigger word of the others."""
        adopt(self.sources, self.folder, self.survey)
        recognise_gone(self.sources, self.folder, self.surveys_in(self.root))
        follow_moves(self.sources, self.root, self.audio_in)
        around = innermost(self.sources, self.root)
        if around and around.path == self.root:
            return around
        listed = self.folder.listed
        settings = Settings(hints=not listed or bool(listed & self.folder.hinted))
        settings.model = self.sources[-1].settings.model if self.sources else settings.model
        usual = usual_trigger(self.folder, listed)
        has_its_own = self.options.trigger not in (None, usual.get("custom_tag"))
        new = SongSource(self.root, settings, usual_trigger={} if has_its_own else usual)
        self.sources.append(around.twin_at(self.root) if around else new)
        return self.sources[-1]

    def apply_flags(self, source: SongSource) -> None:
        given = given_settings(self.options)
        source.unrecorded = [name for name in source.unrecorded if name not in given]
        if lacking := [
            f"--{name.replace('_', '-')}" for name in source.unrecorded if name in ("dataset_json", "split")
        ]:
            raise InputError(
                f"an earlier release prepared {inline(source.path)} with {' and '.join(lacking)}, and did not record "
                'the value; give it once more, or drop it with --dataset-json="" or --split 0'
            )
        if {"normalize", "max_duration"}.intersection(source.unrecorded) and self.writes:
            model = find_model(str(given.get("model", source.settings.model)), self.options.checkpoint_dir)
            vae = find_part(VAE_FOLDER, self.options.checkpoint_dir, model) if self.has_audio else None
            recover_level(source, self.folder, self.surveys_in(self.root), stamp_of_vae(vae))
        earlier = {name: value for name, value in vars(source.settings).items() if value != getattr(Settings, name)}
        if kept := {name: value for name, value in earlier.items() if name not in given}:
            say(inline(f"Keeping the folder's settings for {source.path}: {as_flags(kept)}"))
        if replaced := {name: value for name, value in earlier.items() if given.get(name, value) != value}:
            say(inline(f"Replacing the folder's settings for {source.path}: {as_flags(replaced)}"))
        vars(source.settings).update(given)

    @property
    def has_audio(self) -> bool:
        return bool(self.files_in(self.root).songs) or not self.songs_in(self.root)

    def source_of(self, path: Path) -> SongSource:
        """A list may name songs outside the folder."""
        return innermost(self.covered, path) or self.main

    def read_entries(self) -> list[Entry]:
        if not self.has_audio:
            if (self.root / UNFINISHED_PREPARE).exists():
                raise InputError(f"`prepare` has not finished {self.root}; run it again on the songs first")
            if self.main.settings.split or self.main.settings.normalize != "none":
                raise InputError(f"{self.root} holds tensors, and --normalize or --split needs the audio; leave it out")
            return [stored_entry(path) for path in song_paths(self.root)]
        files = self.files_in(self.root)
        entries = read_songs(self.root, files, self.reading_of)
        if not entries:
            raise InputError(f"{self.root} holds no songs and no tensors; name another folder")
        warn_of_twins(entries)
        self.sheets = sheets_of(files.others, entries, lambda path: self.reading_of(path).code_page)
        return entries

    def reading_of(self, path: Path) -> Reading:
        settings = self.source_of(path).settings
        if settings.dataset_json and not os.path.exists(settings.dataset_json):
            remedy = 'name it with --dataset-json, or go without one by --dataset-json=""'
            raise InputError(f"the list {inline(settings.dataset_json)} is not there; {remedy}")
        return Reading(self.dataset(settings.dataset_json, settings.encoding), settings.encoding)

    def jobs_for(self, entries: list[Entry]) -> list[Job]:
        for source in self.covered:
            own = [entry for entry in entries if not entry.problem and self.source_of(entry.path) is source]
            dataset = self.reading_of(own[0].path).dataset if own and self.has_audio else None
            percent = source.settings.genre_ratio
            apply_genre_ratio(own, dataset.genre_ratio() if dataset and percent is None else percent or 0)
            if "tag_position" in source.unrecorded and any("caption" in entry.fields for entry in own):
                source.settings.tag_position = "replace"  # since its files hold the trigger word alone
            source.unrecorded = []
        notes = Notes()
        jobs = []
        for entry in entries:
            source = self.source_of(entry.path)
            job = Job(entry, SongText(), source.settings, UNREAD)
            with entry.left_out_if_bad():
                job.recording = self.survey(entry.path)
                job.text, job.repeat = text_for(entry, source, notes)
            seconds = min(job.recording.seconds, source.settings.max_duration or job.recording.seconds)
            job.frames = int(seconds * FRAMES_PER_SECOND + 1e-6)
            jobs.append(job)
        notes.tell()
        return jobs

    def take_over_songs(self) -> None:
        """A song that another source had is that source's no longer, so that it is not learned twice."""
        audio = {job.recording.fingerprint for job in self.jobs}
        known = [song for source in self.sources for song in source.songs]
        self.instrumentals = {song.audio for song in known if song.is_instrumental}
        self.earlier_files.update(name for song in known if song.audio in audio for name in song.files)
        for source in self.others:
            source.songs = [song for song in source.songs if song.audio not in audio]
        self.staying = self.folder.listed - self.earlier_files

    def name_files(self) -> list[tuple[SongSource, KnownSong]]:
        """A song keeps the name of its file. A new one never gets that of another source's or another tool's file."""
        taken = {song.tensor_name for source in self.others for song in source.songs}
        taken |= self.folder.metadata.keys() - self.folder.made.keys()
        names = {(source.path, song.name): song.tensor_name for source in self.covered for song in source.songs}
        record = []
        for job in self.jobs:
            path = job.entry.path
            source = self.source_of(path)
            name = (
                normalize_name(path.relative_to(source.path).as_posix())
                if source.path in path.parents
                else job.entry.name
            )
            job.name = names.get((source.path, name), "")
            song = KnownSong(name, job.recording.fingerprint, job.name, [])
            is_confirmed = self.options.instrumental or song.audio in self.instrumentals
            song.is_instrumental = bool(is_confirmed and job.entry.may_lack_its_lyrics)
            record.append((source, song))
        taken |= {job.name for job in self.jobs}
        for job, (source, song) in zip(self.jobs, record, strict=True):
            usual = song.name if is_tensor_file(job.entry.path) else tensor_name(song.name)
            salted = (tensor_name(song.name, salt) for salt in (song.audio, song.audio + str(source.path)))
            job.name = job.name or next(name for name in (usual, *salted) if name not in taken)
            job.whole_name = song.tensor_name = job.name
            taken.add(job.name)
        return record

    def cut_jobs(self) -> list[Job]:
        """With --show, only those of that name."""
        show = self.options.show
        named = self.jobs if show is None else jobs_named(self.jobs, show)
        recording, _, number = (show or "").rpartition("#")
        jobs = []
        for job in named or jobs_named(self.jobs, recording):
            pieces = [job]
            with job.entry.left_out_if_bad():
                pieces = pieces if job.entry.problem else cut(job, self.sheets.get(job.entry.path))
            jobs += [piece for piece in pieces if named or piece.entry.name.endswith(f"#{number}")]
        if not jobs:
            names = listing(job.entry.name for job in self.jobs)
            raise InputError(f"--show: {inline(self.root)} has no song {show!r}; name one of {names}")
        for job in healthy(jobs):
            with job.entry.left_out_if_bad():
                check_length(job.frames * SAMPLES_A_FRAME)
        if long := [job.entry.name for job in healthy(jobs) if job.seconds > LONGEST_GENERATED_SECONDS]:
            warn(f"{listing(long)}: the apps make no song of over 10 minutes; --split 240 cuts a recording into songs")
        return jobs

    def refuse_guesses(self) -> None:
        """Where going on could teach the wrong text."""
        if garbled := [f"{job.entry.name}: {job.entry.problem}" for job in self.jobs if job.entry.needs_encoding]:
            raise InputError("\n  ".join(["some text cannot be read without --encoding:", *map(inline, garbled[:20])]))
        confirmed = {song.tensor_name for _, song in self.record if song.is_instrumental}
        unknown = [
            job for job in healthy(self.jobs) if job.entry.may_lack_its_lyrics and job.whole_name not in confirmed
        ]
        if unknown and self.has_audio:
            raise InputError(
                f"no lyrics were found for {listing((job.entry.name for job in unknown), 50)}, and singing would be "
                "learned as instrumental. If nothing is sung in them, add --instrumental. Otherwise write the words in "
                "NAME.lyrics.txt, or draft them with `describe --lyrics` (beside --audio-dir: --describe)"
            )
        words = {self.folder.trigger_of(name) for name in self.staying} - {""}
        accepted = {"", *words, *map(self.folder.trigger_of, self.earlier_files & self.folder.listed)}
        new_words = {job.text.custom_tag for job in healthy(self.jobs)} - accepted
        if words and new_words and not self.options.add:
            raise InputError(
                f"{inline(self.folder.path)} holds songs with the trigger word {listing(sorted(words))}, not "
                f"{listing(sorted(new_words))}; give another --tensor-dir, or --add to learn both in one adapter"
            )

    def sources_after(self, is_finished: bool) -> list[SongSource]:
        """Until the command has finished, a source has its earlier songs too. One that has none now keeps them."""
        files: dict[str, list[str]] = {}
        for job in healthy(self.jobs):
            files.setdefault(job.whole_name, []).append(job.name)
        sources = list(self.others)
        for source in self.covered:
            songs = [
                dataclasses.replace(song, files=files.get(song.tensor_name, []))
                for owner, song in self.record
                if owner is source
            ]
            if not is_finished:
                songs += source.songs
            elif not songs:
                songs = [dataclasses.replace(song, files=[], tensor_name="") for song in source.songs]
            sources.append(dataclasses.replace(source, songs=songs))
        return sources

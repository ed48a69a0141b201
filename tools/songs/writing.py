"""The two ways in which `prepare` changes a tensor folder: by a plan, or by adding hints to the files as they are."""

import argparse
import contextlib
from collections.abc import Iterator

from ...checkpoint import remove
from ...data import UNFINISHED_PREPARE, normalize_name, song_paths
from ...decoder import FRAMES_PER_SECOND
from ...run_folder import locked
from ...runtime import InputError, RunError, choose_device, inline, is_out_of_memory, listing, say, warn
from ..encoders.conditioning import Conditioner, release
from ..encoders.hints import Hinter
from ..encoders.parts import VAE_FOLDER, find_part
from ..models import find_model
from .adoption import most_usual
from .jobs import Job, healthy
from .planning import UNREAD, Plan, as_flags, given_settings, survey_song
from .preparation import Preparation
from .prompts import SongText
from .record import Entry
from .sources import Settings, read_sources, write_sources
from .tensor_folder import Staging, TensorFolder, refuse_if_in_use
from .texts import stored_text

HINTS_STAGING = ".hints-unfinished"  # training does not refuse it, since the folder is whole after each file


def conditioner_for(model: str, options: argparse.Namespace) -> Conditioner:
    try:
        source = find_model(model, options.checkpoint_dir)
    except InputError as error:
        if not options.model:
            error.add_note("The tensor folder remembers that model. Give --model its present place.")
        raise
    return Conditioner(source, options.checkpoint_dir, choose_device(options.device))


def hinter_for(conditioner: Conditioner, is_demanded: bool) -> Hinter | None:
    try:
        return Hinter(conditioner)
    except InputError:
        if is_demanded:
            raise
        say(f"{conditioner.model} has no audio tokenizer, so the songs get no hints")
        return None


@contextlib.contextmanager
def working(preparation: Preparation) -> Iterator[None]:
    conditioner = preparation.conditioner
    with locked(preparation.folder.path):
        say(f"Preparing songs for {conditioner.model} on {conditioner.device}, in fp32")
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError("out of memory; close other programs, or add --device cpu. Encoded audio is kept") from error
        finally:
            release(conditioner.device)
        remove(preparation.staging.path)


def mark_unfinished(staging: Staging) -> None:
    """Training refuses such a folder. No run can start between the mark and the check."""
    was_marked = staging.path.exists()
    staging.path.mkdir(exist_ok=True)
    try:
        refuse_if_in_use(staging.path.parent)
    except InputError:
        if not was_marked:
            staging.path.rmdir()
        raise


def tell_of_other_files(plan: Plan, listed: set[str], family: str) -> None:
    folder = plan.folder
    stayed = {name: folder.metadata.get(name, {}) for name in sorted(plan.staying)}
    audio_names = {normalize_name(job.entry.path.name) for job in plan.jobs}
    if stayed:
        say(f"The folder also holds {len(stayed)} songs from elsewhere: {listing(stayed)}")
    if unlisted := sorted(folder.files.keys() - listed):
        say(f"The manifest leaves out {listing(unlisted)}, which no present song gives")
    if others := [name for name, song in stayed.items() if song.get("model_family", family) != family]:
        warn(f"{listing(others)} are for another model; prepare their songs with this --model too")
    foreign = {name: str(song.get("filename")) for name, song in stayed.items() if name not in folder.made}
    if twice := [name for name, audio_name in foreign.items() if audio_name in audio_names]:
        warn(f"another tool made {listing(twice)} from audio of the same names; if it is the same, delete those files")


def write_plan(plan: Plan, options: argparse.Namespace) -> None:
    """No file is deleted. The songs that a source no longer has only leave the manifest."""
    folder = plan.folder
    conditioner = conditioner_for(plan.main.settings.model, options)
    wants_hints = any(job.settings.hints for job in plan.jobs)
    hinter = hinter_for(conditioner, is_demanded=bool(options.hints)) if wants_hints else None
    vae = find_part(VAE_FOLDER, options.checkpoint_dir, conditioner.model) if plan.has_audio else None
    preparation = Preparation(folder, Staging(folder.path / UNFINISHED_PREPARE), conditioner, hinter, vae)
    with working(preparation):
        if repr(read_sources(folder.path)) != plan.as_read:
            raise InputError(f"another `prepare` has just changed {inline(folder.path)}; run this one again")
        mark_unfinished(preparation.staging)
        write_sources(folder.path, plan.sources_after(is_finished=False))
        preparation.prepare(plan.jobs, plan.staying)
        if not healthy(plan.jobs):
            say("No song could be prepared, so the folder keeps the songs that it had")
            return
        listed = plan.staying | {job.name for job in healthy(plan.jobs)}
        folder.write_manifest(listed, preparation.about)
        write_sources(folder.path, plan.sources_after(is_finished=True))
        tell_of_other_files(plan, listed, preparation.about["model_family"])


def add_hints_in_place(options: argparse.Namespace) -> list[Job]:
    path = options.tensor_dir
    changes = {name: value for name, value in given_settings(options).items() if name not in ("hints", "model")}
    if changes or not options.hints:
        wanted = as_flags(changes) or "a repair"
        raise InputError(f"{inline(path)} itself can only gain --hints; for {wanted}, give another --tensor-dir")
    if (path / UNFINISHED_PREPARE).exists():
        raise InputError(f"`prepare` has not finished {inline(path)}; run it again on the songs first")
    jobs = []
    for file in song_paths(path):
        name = normalize_name(file.name)
        job = Job(Entry(file, name), SongText(), Settings(), UNREAD, name)
        with job.entry.left_out_if_bad():
            job.recording = survey_song(file)
            job.frames = round(job.recording.seconds * FRAMES_PER_SECOND)
            job.text = stored_text(job.entry)
        jobs.append(job)
    folder = TensorFolder(path)
    sources = read_sources(path)
    models = [source.settings.model for source in sources]
    models = models or [song.get("model", "") for song in folder.metadata.values()]
    conditioner = conditioner_for(options.model or most_usual(filter(None, models)) or Settings.model, options)
    preparation = Preparation(folder, Staging(path / HINTS_STAGING), conditioner, Hinter(conditioner), None)
    with working(preparation):
        for source in sources:
            source.settings.hints = True
        if sources:
            write_sources(path, sources)
        preparation.add_hints(jobs)
    return jobs

"""The two ways in which `prepare` changes a tensor folder: by a plan, or by adding hints to the files as they are."""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ...checkpoint import remove
from ...data import UNFINISHED_PREPARE, normalize_name, song_paths
from ...run_folder import locked
from ...runtime import InputError, RunError, choose_device, detail, inline, is_out_of_memory, listing, say, warn
from ...settings import without
from ..encoders.conditioning import Conditioner, release
from ..encoders.hints import Hinter
from ..encoders.parts import VAE_FOLDER, find_part
from ..models import find_model
from ..song_text import TEXT_FIELDS
from .encoding import Encoder, Job
from .memory import read_memory, write_memory
from .planning import Plan, Request, identify, memory_after
from .song import Description, Song, SongFlags, usable
from .tensor_folder import STORED, Staging, TensorFolder, most_usual, refuse_if_in_use, stored_text

HINTS_STAGING = ".hints-unfinished"  # training does not refuse it, since the folder is whole after each file


class Machine(NamedTuple):
    """Where the models are looked up, and where they run."""

    checkpoint_dir: str | None
    device: str


def conditioner_for(model: str, request: Request, machine: Machine) -> Conditioner:
    try:
        source = find_model(model, machine.checkpoint_dir)
    except InputError as error:
        if "model" not in request.given:
            error.add_note("The tensor folder remembers that model. Give --model its present place.")
        raise
    return Conditioner(source, machine.checkpoint_dir, choose_device(machine.device))


def hinter_for(conditioner: Conditioner, is_demanded: bool) -> Hinter | None:
    try:
        return Hinter(conditioner)
    except InputError:
        if is_demanded:
            raise
        say(f"{conditioner.model} has no audio tokenizer, so the songs get no hints")
        return None


@contextlib.contextmanager
def working(encoder: Encoder) -> Iterator[None]:
    conditioner = encoder.conditioner
    with locked(encoder.folder.path):
        detail(f"Preparing songs for {conditioner.model} on {conditioner.device}, in fp32")
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError("out of memory; close other programs, or add --device cpu. Encoded audio is kept") from error
        finally:
            release(conditioner.device)
        remove(encoder.staging.path)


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
    folder = plan.tensors
    stayed = {name: folder.metadata.get(name, {}) for name in sorted(plan.staying)}
    audio_names = {normalize_name(song.path.name) for song in plan.songs}
    if stayed:
        say(f"The folder also holds {len(stayed)} songs from elsewhere: {listing(stayed)}")
    if not plan.request.is_cache and (unlisted := sorted(folder.files.keys() - listed)):
        say(f"The manifest leaves out {listing(unlisted)}, which no present song gives")
    if others := [name for name, song in stayed.items() if song.get("model_family", family) != family]:
        warn(f"{listing(others)} are for another model; prepare their songs with this --model too")
    foreign = {name: str(song.get("filename")) for name, song in stayed.items() if name not in folder.made}
    if twice := [name for name, audio_name in foreign.items() if audio_name in audio_names]:
        warn(f"another tool made {listing(twice)} from audio of the same names; if it is the same, delete those files")


def write_plan(plan: Plan, machine: Machine, then: Callable[[], object] = lambda: None) -> list[Job]:
    """Make the tensor folder hold the plan's songs. No file is deleted: a song that is gone only leaves the manifest.

    then: what is done while the folder is still locked, so that no other command can come in between.
    """
    folder, request = plan.tensors, plan.request
    songs = usable(plan.songs)
    conditioner = conditioner_for(songs[0].flags.model, request, machine)
    wants_hints = any(song.flags.hints for song in songs)
    hinter = hinter_for(conditioner, is_demanded=bool(request.given.get("hints"))) if wants_hints else None
    vae = find_part(VAE_FOLDER, machine.checkpoint_dir, conditioner.model) if plan.has_audio else None
    encoder = Encoder(folder, Staging(folder.path / UNFINISHED_PREPARE), conditioner, hinter, vae)
    with working(encoder):
        if folder.has_changed():
            raise InputError(f"another `prepare` has just changed {inline(folder.path)}; run this one again")
        mark_unfinished(encoder.staging)
        write_memory(folder, memory_after(plan, is_finished=False))
        jobs = encoder.prepare(plan.songs, plan.staying)
        if not usable(plan.songs):
            say("No song could be prepared, so the folder keeps the songs that it had")
            return jobs
        listed = plan.staying | {song.tensor_name for song in usable(plan.songs)}
        folder.write_manifest(listed, encoder.about)
        write_memory(folder, memory_after(plan, is_finished=True))
        tell_of_other_files(plan, listed, encoder.about["model_family"])
        then()
    return jobs


def add_hints_in_place(request: Request, machine: Machine) -> tuple[list[Song], list[Job]]:
    path = request.folder
    changes = without(request.given, ["hints", "model", "instrumental"])
    if changes or not request.given.get("hints"):
        wanted = as_flags(changes) or "a repair"
        raise InputError(f"{inline(path)} itself can only gain --hints; for {wanted}, give another --tensor-dir")
    if (path / UNFINISHED_PREPARE).exists():
        raise InputError(f"`prepare` has not finished {inline(path)}; run it again on the songs first")
    songs = [Song(file, normalize_name(file.name), tensor_name=normalize_name(file.name)) for file in song_paths(path)]
    for song in songs:
        with song.left_out_if_bad():
            song.file_digest, song.recording = identify(song.path, request.recordings)
            song.description = Description(stored_text(song.path), dict.fromkeys(TEXT_FIELDS, STORED))
    folder = TensorFolder(path)
    known = read_memory(folder)
    models = [song.flags.model for song in known] or [song.get("model", "") for song in folder.metadata.values()]
    model = request.given.get("model") or most_usual(filter(None, models), SongFlags.model)
    conditioner = conditioner_for(model, request, machine)
    encoder = Encoder(folder, Staging(path / HINTS_STAGING), conditioner, Hinter(conditioner), None)
    with working(encoder):
        if known:
            write_memory(folder, [replace(song, flags=replace(song.flags, hints=True)) for song in known])
        return songs, encoder.add_hints(songs)


def as_flags(settings: Mapping[str, object]) -> str:
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if value is False or (name, value) == ("trigger", ""):
            flags.append(f"--no-{flag}")
        elif value is True:
            flags.append(f"--{flag}")
        else:
            flags.append(f"--{flag} {value:g}" if isinstance(value, float) else f"--{flag} {shlex.quote(str(value))}")
    return " ".join(flags)

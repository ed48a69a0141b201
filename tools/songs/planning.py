"""From a folder to the songs that will be learned, before any model loads. Nothing here writes a file.

The way is: scan, recognise each song, read its sources, resolve its text, name its file, and cut it.
`describe` and `prepare` both take it.
"""

import itertools
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...checkpoint import file_digest
from ...data import UNFINISHED_PREPARE, is_tensor_file, normalize_name, song_paths, tensor_files_in
from ...decoder import FRAMES_PER_SECOND
from ...runtime import InputError, inline, progress_bar, warn
from ..audio import SAMPLES_A_FRAME, Recording, check_length, survey
from .cues import Sheet, sheets_of
from .fields import Fields, Notes, Reading, TextFile
from .folder import FolderFiles, files_in, note_unread
from .forms import read_form
from .lists import DatasetFile, is_table, read_tables
from .memory import KnownSong, Recognizer, read_memory
from .pieces import cut
from .resolve import merge, resolve_text
from .song import Song, SongFlags, usable
from .sources import Author, Layer, SongFiles, read_layers
from .tensor_folder import (
    TensorFolder,
    digest,
    latents_fingerprint,
    most_usual,
    stored_latents,
    stored_reading,
    tensor_name,
)
from .typed_text import read_typed

LONGEST_GENERATED_SECONDS = 600


@dataclass(frozen=True)
class Request:
    """What a command line says about its songs."""

    folder: Path
    tensor_dir: Path | None = None
    given: dict[str, Any] = field(default_factory=dict)  # those of SongFlags that are on the line
    is_cache: bool = False  # whether the tensor folder is only a cache, which remembers no flag and keeps no other song
    recordings: dict[str, Recording] = field(default_factory=dict)  # of the files decoded so far, by their digests


@dataclass
class Plan:
    request: Request
    tensors: TensorFolder
    known: list[KnownSong]  # what the tensor folder remembers
    has_audio: bool = True  # else the songs are tensor files that are repaired
    recordings: list[Song] = field(default_factory=list)  # uncut
    songs: list[Song] = field(default_factory=list)  # cut
    sheets: dict[Path, Sheet] = field(default_factory=dict)
    known_as: dict[Song, KnownSong] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)

    @property
    def replaced(self) -> list[KnownSong]:
        """Return the known songs that this command decides about: those it found, and those gone from its folder."""
        root = self.request.folder
        found = {song.recording.fingerprint for song in self.recordings} - {""}
        recognised = set(self.known_as.values())
        return [
            known
            for known in self.known
            if known in recognised
            or known.fingerprint in found
            or known.folder == root
            or known.path.is_relative_to(root)
        ]

    @property
    def staying(self) -> set[str]:
        """Return the tensor folder's other files, which stay in its manifest."""
        if self.request.is_cache:
            return set()
        return self.tensors.listed - {name for known in self.replaced for name in known.files}


def plan_songs(request: Request) -> Plan:
    tensors = TensorFolder(request.tensor_dir)
    plan = Plan(request, tensors, read_memory(tensors))
    for known in plan.known:
        if known.file_digest:
            request.recordings[known.file_digest] = Recording(known.fingerprint, known.samples, known.channels)
    files = files_in(request.folder)
    plan.has_audio = bool(files.songs) or not tensor_files_in(request.folder)
    layers = read_audio_folder(plan, files) if plan.has_audio else read_tensor_folder(plan)
    plan.recordings = list(layers)
    if not plan.recordings:
        raise InputError(f"{request.folder} holds no songs and no tensors; name the folder of the audio files")
    settle_flags(plan)
    for_genre = chosen_for_genre(layers)
    for song in usable(plan.recordings):
        with song.left_out_if_bad():
            song.description, notes = resolve_text(layers[song], song.flags, song in for_genre)
            for note in notes:
                plan.notes.add(song.name, note)
    name_tensor_files(plan)
    plan.songs = [piece for song in plan.recordings for piece in pieces_to_learn(plan, song)]
    return plan


# Scanning and reading


def recognise(plan: Plan, songs: list[Song]) -> None:
    """Give each song its recording, and the flags that the tensor folder remembers for it under those of the line."""
    request = plan.request
    recognizer = Recognizer(plan.known)
    for song in progress_bar([song for song in usable(songs) if not song.file_digest], "Reading songs", unit="song"):
        with song.left_out_if_bad():
            song.file_digest, song.recording = identify(song.path, request.recordings)
        known = None if request.is_cache else recognizer.find(song)
        if known:
            plan.known_as[song] = known
        song.flags = replace(known.flags if known else SongFlags(), **request.given)


def identify(path: Path, recordings: dict[str, Recording]) -> tuple[str, Recording]:
    """Return the digest of a file and its recording. A file whose bytes are known is not decoded again."""
    try:
        bytes_digest = file_digest(path)
    except OSError as error:
        raise InputError(f"it cannot be opened ({error.strerror}); check it and its permissions") from error
    if bytes_digest in recordings:
        return bytes_digest, recordings[bytes_digest]
    if is_tensor_file(path):
        recordings[bytes_digest] = Recording(
            latents_fingerprint(path)[:32], len(stored_latents(path)) * SAMPLES_A_FRAME, 2
        )
    else:
        recordings[bytes_digest] = survey(path)
    return bytes_digest, recordings[bytes_digest]


def lists_for(plan: Plan, songs: list[Song]) -> dict[str, list[Song]]:
    """Return the songs of each --dataset-json. A new song is subject to the list of the known song nearest to it."""
    root = plan.request.folder
    if "dataset_json" in plan.request.given:
        return {plan.request.given["dataset_json"]: songs}
    recognise(plan, songs)
    lists = {song.path: song.flags.dataset_json for song in plan.known_as}
    outside = [known for known in plan.known if known.folder == root and not known.path.is_relative_to(root)]
    if outside and not lists and not plan.request.is_cache:
        return {outside[0].flags.dataset_json: songs}
    if not any(lists.values()):
        return {"": songs}
    songs_of = defaultdict(list)
    for song in songs:
        nearest = max(lists, key=lambda path: len(os.path.commonprefix([path.parts, song.path.parts])))
        songs_of[lists[nearest]].append(song)
    return songs_of


def choose_songs(plan: Plan, songs: list[Song], files: SongFiles) -> list[Song]:
    """Return the songs that count. Where there is a list, it decides that."""
    chosen = []
    for path, its_songs in lists_for(plan, songs).items():
        if path and not os.path.exists(path):
            remedy = 'name it with --dataset-json, or go without one by --dataset-json=""'
            raise InputError(f"the list {inline(path)} is not there; {remedy}")
        if not path:
            recognise(plan, its_songs)
            chosen += its_songs
            continue
        encodings = [
            plan.request.given.get("encoding"),
            *(
                known.flags.encoding
                for known in plan.known
                if known.flags.dataset_json == path and not plan.request.is_cache
            ),
        ]
        dataset = DatasetFile(Path(path), next(filter(None, encodings), None))
        listed = dataset.choose(its_songs, plan.request.folder, plan.notes)
        recognise(plan, list(listed))
        for song in listed:
            song.flags = replace(song.flags, dataset_json=path)
            song.genre_ratio_of_list = dataset.genre_ratio()
        files.in_dataset |= listed
        files.used.add(Path(path))
        chosen += listed
    return chosen


def read_audio_folder(plan: Plan, found: FolderFiles) -> dict[Song, list[Layer]]:
    """Return the songs that count, each with what its sources say."""
    root = plan.request.folder
    flags = SongFlags(**plan.request.given)
    songs = [Song(path, normalize_name(path.relative_to(root).as_posix()), flags=flags) for path in found.songs]
    files = SongFiles(root, found.others, songs, plan.notes)
    chosen = choose_songs(plan, songs, files)
    lists = {os.path.realpath(path) for path in files.used}
    others = [path for path in found.others if os.path.realpath(path) not in lists]
    tables = [path for path in others if is_table(path) and songs]
    files.in_tables = read_tables(tables, root, songs, plan.notes)
    # The files of a song that its list leaves out are read too, so that they are not named as unread.
    layers = {song: read_layers(files, song) for song in dict.fromkeys(songs + usable(chosen))}
    sheets = [path for path in others if path.suffix.lower() == ".cue"]
    plan.sheets = sheets_of(sheets, chosen, next((song.flags.encoding for song in chosen if song.flags.encoding), None))
    read = {*files.used, *tables, *sheets}
    unread = [path for path in others if path not in read] if songs else []
    note_unread(unread, root, plan.notes)
    stems = Counter(song.path.with_suffix("") for song in usable(chosen))
    for song in usable(chosen):
        if stems[song.path.with_suffix("")] > 1:
            plan.notes.add(
                song.name, "they differ only in format, and each counts as a song; move copies out of the folder"
            )
    return {song: layers.get(song, []) for song in chosen}


def read_tensor_folder(plan: Plan) -> dict[Song, list[Layer]]:
    root = plan.request.folder
    if (root / UNFINISHED_PREPARE).exists():
        raise InputError(f"`prepare` has not finished {root}; run it again on the songs first")
    songs = [Song(path, normalize_name(path.name)) for path in song_paths(root)]
    recognise(plan, songs)
    if any(song.flags.split or song.flags.normalize != "none" for song in songs):
        raise InputError(f"{root} holds tensors, and --normalize or --split needs the audio; leave it out")
    layers: dict[Song, list[Layer]] = {song: [] for song in songs}
    for song in usable(songs):
        with song.left_out_if_bad():
            layers[song].append(Layer(Author.USER, stored_reading(song)))
    return layers


# What depends on the other songs


def settle_flags(plan: Plan) -> None:
    """Give a new song the model, the hints and the trigger word of its fellows, and all songs one model."""
    given, tensors = plan.request.given, plan.tensors
    if plan.request.is_cache:
        return
    recognised = [plan.known_as[song] for song in plan.recordings if song in plan.known_as]
    fellows = {name for known in recognised for name in known.files if name in tensors.metadata} or plan.staying
    models = [known.flags.model for known in recognised or plan.known]
    model = given.get("model") or most_usual(models, SongFlags.model)
    trigger, position = tensors.usual_trigger(fellows)
    if given.get("trigger") not in (None, trigger):
        trigger, position = "", "prepend"
    hints = given.get("hints", not fellows or bool(fellows & tensors.hinted))
    for song in plan.recordings:
        song.flags = replace(song.flags, model=model)
        if song not in plan.known_as:
            song.flags = replace(song.flags, hints=hints, folder_trigger=trigger, folder_tag_position=position)


def chosen_for_genre(layers: dict[Song, list[Layer]]) -> set[Song]:
    """Return the songs whose genre becomes their caption. A digest of their names chooses, so it is always the same."""
    by_ratio = defaultdict(list)
    for song in usable(layers):
        by_ratio[song.genre_ratio_of_list if song.flags.genre_ratio is None else song.flags.genre_ratio].append(song)
    chosen: set[Song] = set()
    for percent, songs in by_ratio.items():
        keys = {song: {name for layer in layers[song] for name in layer.reading.fields} for song in songs}
        free = [song for song in songs if "genre" in keys[song] and "prompt_override" not in keys[song]]
        wanted = int(len(songs) * percent / 100)
        if wanted > len(free):
            cause = f"{len(free)} have a genre and no prompt_override"
            warn(f"a genre ratio of {percent:g}% means {wanted} songs, but {cause}")
        chosen.update(sorted(free, key=lambda song: digest(song.name))[:wanted])
    return chosen


def name_tensor_files(plan: Plan) -> None:
    """Name each song's file. A known song keeps its name, and a new one never gets that of a file which stays."""
    replaced = set(plan.replaced)
    taken = set() if plan.request.is_cache else plan.tensors.metadata.keys() - plan.tensors.made.keys()
    taken |= {known.whole_name for known in plan.known if known not in replaced and not plan.request.is_cache}
    # A song that is where it was comes first, so that its copy does not take its name.
    for song, known in sorted(plan.known_as.items(), key=lambda pair: pair[0].path != pair[1].path):
        if known.whole_name not in taken:
            song.whole_name = known.whole_name
            taken.add(song.whole_name)
    for song in plan.recordings:
        usual = tensor_name(song.name) if plan.has_audio else song.name
        salted = (tensor_name(song.name, song.recording.fingerprint + str(number)) for number in itertools.count())
        song.whole_name = song.whole_name or next(
            name for name in itertools.chain([usual], salted) if name not in taken
        )
        song.tensor_name = song.whole_name
        taken.add(song.whole_name)


def pieces_to_learn(plan: Plan, recording: Song) -> list[Song]:
    pieces = [recording]
    with recording.left_out_if_bad():
        if not recording.problem and not recording.description.lacks_lyrics:
            pieces = cut(recording, plan.sheets.get(recording.path), plan.notes)
    for song in usable(pieces):
        if song.description.lacks_lyrics:  # it is not cut until its lyrics are known
            continue
        with song.left_out_if_bad():
            check_length(song.frames * SAMPLES_A_FRAME)
            if song.frames > LONGEST_GENERATED_SECONDS * FRAMES_PER_SECOND:
                plan.notes.add(
                    song.name, "the apps make no song of over 10 minutes; --split 240 cuts a recording into songs"
                )
    return pieces


def memory_after(plan: Plan, is_finished: bool) -> list[KnownSong]:
    """Return what the tensor folder is to remember. Until the command ends, songs keep their earlier files too."""
    pieces_of_name = defaultdict(list)
    for song in usable(plan.songs):
        pieces_of_name[song.whole_name].append(song)
    now = []
    for song in plan.recordings:
        known = plan.known_as.get(song)
        pieces = pieces_of_name[song.whole_name]
        files = [piece.tensor_name for piece in pieces] + (known.files if known and not is_finished else [])
        # --instrumental holds only for the songs that needed it, so that lyrics which go missing are noticed.
        needed_it = any(piece.description.origins.get("lyrics") == "--instrumental" for piece in pieces)
        flags = replace(song.flags, instrumental=needed_it) if pieces else song.flags
        fingerprint, samples, channels = song.recording
        if fingerprint:
            now.append(
                KnownSong(
                    fingerprint,
                    song.path,
                    plan.request.folder,
                    song.whole_name,
                    files,
                    flags,
                    song.file_digest,
                    samples,
                    channels,
                )
            )
    present = {song.fingerprint for song in now}
    recognised = set(plan.known_as.values())
    replaced = set(plan.replaced)
    others = [known for known in plan.known if known.fingerprint not in present and known not in recognised]
    if is_finished:  # a song that is gone keeps its flags, in case it comes back
        others = [replace(known, files=[]) if known in replaced or plan.request.is_cache else known for known in others]
    return others + now


def lyrics_in_file(path: Path, code_page: str | None) -> Fields:
    """Return the lyrics of one file, and their language if it gives one, as if it lay beside a song."""
    notes = Notes()
    file = TextFile(normalize_name(str(path)), notes)
    fields = read_form(read_typed(path, code_page), "lyrics", file, may_have_keys=True)
    reading = Reading(normalize_name(path.name), fields, is_lrc=path.suffix.lower().endswith("lrc"))
    merged = merge([Layer(Author.USER, reading)])
    for remark in merged.notes + merged.lyric_remarks:
        file.note(remark)
    notes.tell()
    return {name: value.text for name in ("lyrics", "language") if (value := merged.best(name))}

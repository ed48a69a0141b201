"""An --audio-dir line whose folder already holds a run: it goes on, is finished, or differs and is refused."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..checkpoint import read_record
from ..data import check_songs, one_line, open_tensor_dir
from ..run_folder import checkpoints_in, run_dir_for_checkpoint, saved_step
from ..runtime import InputError, inline, listing, short_path
from ..settings import (
    FEWEST_SONGS_TO_SPLIT,
    RECIPE,
    Settings,
    SplitSize,
    TrainConfig,
    flag,
    settings_of,
    total_steps,
    without,
)
from .arguments import command_line
from .history import History, history_in
from .lines import LineRecord, free_folders, in_new_folder, with_flag, without_flags
from .songs.planning import Plan
from .songs.song import Song, usable
from .songs.tensor_folder import TensorFolder, digest
from .verdict import verdict

LENGTH_SETTINGS = ["epochs", "max_steps", "stop_when_learned", "early_stop_patience"]
# Error messages advise changing these two, so they may change as the device may.
MACHINE_SETTINGS = ["precision", "quantize"]
# What is recorded of each song, as a refusal names it. Only the first that differs is named.
ASPECTS = {
    "audio": "the audio",
    "trigger": "the trigger word",
    "caption": "the caption",
    "caption_start": "the caption",
    "lyrics": "the lyrics",
    "metas": "the tempo, key, time signature or language",
    "cut": "the length",
    "level": "--normalize",
    "hints": "the hints",
    "repeat": "the repeats",
}


def earlier_run(config: TrainConfig) -> History | None:
    """Return the run that this line would go on with, if that has saved anything."""
    if config.resume_from not in (None, "latest"):
        named = Path(config.resume_from or "")
        return history_in(named if checkpoints_in(named) else run_dir_for_checkpoint(named))
    run = Path(config.output_dir)
    if config.overwrite and not (config.resume_from and checkpoints_in(run)):
        return None
    return history_in(run) if checkpoints_in(run) or saved_step(run / "final") else None


# What a line records


def model_name(model: str | None) -> str:
    """Return one name for a variant and for its folder, wherever that lies."""
    return Path(model or "turbo").name.lower().replace("_", "-").removeprefix("acestep-v15-")


def settings_to_compare(typed: TrainConfig) -> Settings:
    """Return the settings that decide what is learned, other than the length. Paths stay as they were typed."""
    settings = without(settings_of(typed, RECIPE), LENGTH_SETTINGS + MACHINE_SETTINGS)
    paths = {"init_from": typed.init_from, "preserve_dir": typed.preserve_dir}
    settings |= {name: path and os.path.normpath(path) for name, path in paths.items()}
    return settings | {"model": model_name(typed.model)}


def text_aspects(text: Mapping[str, Any]) -> Settings:
    """Return the aspects of a song's text, given under the keys of a tensor file's metadata."""
    metas = [str(text.get(name)) for name in ("bpm", "keyscale", "timesignature", "language")]
    return {
        "trigger": str(text.get("custom_tag") or ""),
        "caption": digest(str(text.get("caption"))),
        "caption_start": digest(one_line(text.get("caption"))),  # as much as run_info.json has
        "lyrics": digest(str(text.get("lyrics"))),
        "metas": digest(metas),
    }


def aspects_of(song: Song) -> Settings:
    text = song.description.text
    return text_aspects(dataclasses.asdict(text) | {"caption": text.final_caption()}) | {
        "title": song.name,
        "audio": song.piece.song_id if song.piece else song.recording.fingerprint,
        "cut": [song.piece.start if song.piece else 0, song.frames],
        "level": song.flags.normalize,
        "hints": song.flags.hints,
        "repeat": song.description.repeat,
    }


def aspects_in_file(tensors: TensorFolder, name: str) -> Settings:
    """Return the aspects that a tensor file shows, which are none if it is gone."""
    metadata = tensors.metadata.get(name)
    if not metadata:
        return {}
    audio = {"audio": str(metadata["song_id"])} if "song_id" in metadata else {}
    return text_aspects(metadata) | audio | {"title": str(metadata.get("filename") or name)}


def songs_to_compare(plan: Plan) -> dict[str, Settings]:
    """Return the aspects of each song that the plan would train on, by the name of its tensor file."""
    staying = {name: aspects_in_file(plan.tensors, name) for name in sorted(plan.staying)}
    return staying | {song.tensor_name: aspects_of(song) for song in usable(plan.songs)}


# What differs


def changed_settings(history: History, then: LineRecord | None, now: Settings) -> list[str]:
    """Name each setting that is neither as it was typed then, nor the value that the run uses."""
    used = history.settings | {"model": model_name(history.settings.get("model"))}
    if then:
        typed = then["settings"]
        if typed["init_from"] and not os.path.exists(typed["init_from"]):  # it has moved, and is no longer needed
            now = without(now, ["init_from"])
    else:  # no line was recorded, so a flag that is left out keeps the run's value
        typed = settings_to_compare(TrainConfig())
        now = without(now, ["init_from", "preserve_dir"])
    changes = []
    for name, value in now.items():
        if value not in (typed.get(name, value), used.get(name, value)):
            before = typed[name] if then and typed[name] is not None else used[name]
            changes.append(f"{flag(name)} was {shown(before)} and is now {shown(value)}")
    return changes


def shown(value: object) -> str:
    if isinstance(value, list):
        return inline(" ".join(value))
    return "not given" if value in (None, "") else inline(value)


def songs_of_run(history: History, then: LineRecord | None) -> dict[str, Settings]:
    """Return the aspects of the run's songs.

    Without a recorded line, the run knows its captions. Tensor files that have not changed tell the rest.
    """
    if then:
        return then["songs"]
    tensor_dir = history.settings.get("tensor_dir")
    tensors = TensorFolder(Path(tensor_dir) if tensor_dir else None)
    unchanged = unchanged_files(history)
    songs = {}
    for song in history.info["songs"]:
        known = {"title": song.get("title") or song["name"], "caption_start": digest(song["caption"])}
        songs[song["name"]] = aspects_in_file(tensors, song["name"]) if song["name"] in unchanged else known
    return songs


def unchanged_files(history: History) -> set[str]:
    """Return the names of the run's tensor files that have the checksums of its last checkpoint."""
    try:
        checksums = read_record(checkpoints_in(history.folder)[-1])["identity"]["songs"]
        songs = check_songs(open_tensor_dir(history.settings.get("tensor_dir") or "")).good
    except (IndexError, InputError):  # the checkpoints or the tensors are gone
        return set()
    return {song.name for song in songs if checksums.get(song.name) == song.checksum}


def added_and_missing(then: dict[str, Settings], now: dict[str, Settings]) -> list[str]:
    changes = []
    for verb, these, others in (("added", now, then), ("missing", then, now)):
        if titles := [song.get("title", name) for name, song in these.items() if name not in others]:
            changes.append(f"songs {verb}: {listing(titles)}")
    return changes


def changed_aspects(then: dict[str, Settings], now: dict[str, Settings]) -> list[str]:
    titles_by_change = defaultdict(list)
    for name, song in now.items():
        before = then.get(name, {})
        differing = [key for key in ASPECTS if key in song and key in before and song[key] != before[key]]
        if differing[:1] == ["trigger"]:
            change = f"the trigger word was {shown(before['trigger'])} and is now {shown(song['trigger'])}"
            titles_by_change[change].append(song["title"])
        elif differing:
            titles_by_change[f"{ASPECTS[differing[0]]} changed"].append(song["title"])
    return [f"{change} in {listing(titles, 3)}" for change, titles in titles_by_change.items()]


# The length


def length_in_steps(history: History, config: TrainConfig) -> int:
    """Return the updates that the config asks of this run's songs, which without a length are the default."""
    return total_steps(config, SplitSize(epoch_items=history.info["updates_an_epoch"]))


def length_settings(history: History, typed: TrainConfig) -> Settings:
    """Return the settings that give a run the default length, if its shorter one was typed and is now left out."""
    was_typed = "epochs" not in history.info.get("derived", {}) or history.settings.get("max_steps")
    steps = length_in_steps(history, typed)
    if typed.epochs or typed.max_steps or not was_typed or steps <= history.info["total_steps"]:
        return {}
    holds_out = any(song["held_out"] for song in history.info["songs"])
    stops = holds_out and typed.stop_when_learned is not False and not typed.early_stop_patience
    return {"epochs": steps // history.info["updates_an_epoch"], "stop_when_learned": stops}


def asks_for_more(history: History, typed: TrainConfig) -> bool:
    """Return whether the line wants more updates than this finished run has made."""
    has_length = bool(typed.epochs or typed.max_steps)
    if history.outcome == "stopped_early":
        has_other_patience = typed.early_stop_patience != history.settings.get("early_stop_patience")
        return has_length or has_other_patience or typed.stop_when_learned is False
    if has_length:
        return length_in_steps(history, typed) > history.info["total_steps"]
    return bool(length_settings(history, typed))


def length_problems(history: History, typed: TrainConfig) -> list[str]:
    saves = [*checkpoints_in(history.folder)[-1:], history.folder / "final"]
    made = max(map(saved_step, saves))
    wanted = length_in_steps(history, typed)
    if (typed.epochs or typed.max_steps) and wanted < made:
        return [f"the line asks for {wanted} updates, and the run has made {made}"]
    if not checkpoints_in(history.folder) and asks_for_more(history, typed):
        return ["the line asks for more updates, and the run's checkpoints are gone"]
    was_only_a_trial = not history.settings.get("val_every") and "val_split" in history.info.get("derived", {})
    if was_only_a_trial and length_settings(history, typed) and len(history.info["songs"]) >= FEWEST_SONGS_TO_SPLIT:
        return ["the run was too short to hold songs out, which a run of the default length does"]
    return []


# The refusal


def refuse_if_different(history: History, then: LineRecord | None, now: LineRecord, typed: TrainConfig) -> None:
    """Raise if the line would train something else than the run. --resume-from may change what a resume can bridge."""
    songs = songs_of_run(history, then)
    changes = added_and_missing(songs, now["songs"])
    if not typed.allow_changed_songs:
        changes += changed_aspects(songs, now["songs"])
        if then and now["describes"] and not then["describes"]:
            changes.append("--describe was not given")
    if not typed.resume_from:
        changes += changed_settings(history, then, now["settings"])
        changes += length_problems(history, typed)
    if not changes:
        return
    run = inline(short_path(history.folder))
    lines = [f"{run} holds a run that differs from this line, so nothing was done:"]
    lines += [f"  {change}" for change in changes]
    folders = free_folders(history.folder)
    has_other_model = any(change.startswith("--model ") for change in changes)
    if (adapter := adapter_to_go_on_from(history)) and not has_other_model:
        words = with_flag(in_new_folder(now["words"], next(folders)), "--init-from", short_path(adapter))
        purpose = "To go on from its adapter in a new folder, with that adapter's kind, rank and layers, run:"
        lines += [purpose, command_line(words)]
    words = in_new_folder(now["words"], next(folders))
    if any(change.startswith("--init-from ") for change in changes) and typed.init_from:
        lines += ["To start from the adapter that you named, in a new folder, run:", command_line(words)]
    else:
        lines += ["To start afresh in a new folder, run:", command_line(without_flags(words, "--init-from"))]
    raise InputError("\n".join(lines))


def adapter_to_go_on_from(history: History) -> Path | None:
    """Return the run's folder, which stands for its recommended save, or else a checkpoint that no verdict damns."""
    if history.recommended:
        return history.folder
    checkpoints = checkpoints_in(history.folder)
    return checkpoints[-1] if checkpoints and verdict(history).tone != "harmful" else None

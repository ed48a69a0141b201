"""The two keys of a song's metadata that depend on the other songs of its folder: `filename` and `song_group`."""

import itertools
import re
from collections import defaultdict
from pathlib import PurePath
from typing import Any

from ...decoder import FRAMES_PER_SECOND
from .fields import folded

Metadata = dict[str, Any]


def base_name(song: Metadata) -> str:
    return str(song.get("filename", "")).rpartition("/")[2]


def name_with_albums(songs: list[Metadata]) -> None:
    """Songs of one file name get as many of their folders before it as tell them apart."""
    namesakes = defaultdict(list)
    for song in songs:
        if song.get("audio_path") == song["prepared"].get("file"):  # a repaired file keeps its name
            namesakes[base_name(song)].append(song)
    for name, group in namesakes.items():
        folders = [PurePath(song["audio_path"]).parent.parts[1:] for song in group]
        depth = 0
        while len({parts[::-1][:depth] for parts in folders}) < len(set(folders)):
            depth += 1
        for song, parts in zip(group, folders, strict=True):
            song["filename"] = "/".join([*parts[max(0, len(parts) - depth) :], name])


def id_of(song: Metadata) -> str:
    return str(song.get("song_id") or song["prepared"].get("audio"))


def are_twins(first: Metadata, second: Metadata) -> bool:
    """Of two songs with one stem: whether their recordings are about as long, and they are not two tracks of it."""
    made = [song["prepared"] for song in (first, second)]
    shorter, longer = sorted(one.get("recording_seconds", one.get("frames", 0) / FRAMES_PER_SECOND) for one in made)
    tracks = {song["prepared"].get("track", id_of(song)) for song in (first, second) if song.get("recording_id")}
    return longer - shorter <= 0.1 + longer / 200 and len(tracks) < 2  # an encoder's padding, or another rip's pause


def group_songs(songs: list[Metadata]) -> None:
    """One `song_group` for a song's pieces, its copies in any format, and an uncut recording with its tracks."""
    group_of = {id_of(song): {id_of(song)} for song in songs}
    links = [(id_of(song), song["recording_id"]) for song in songs if song.get("recording_id") in group_of]
    namesakes = defaultdict(list)
    for song in songs:
        if stem := folded(re.sub(r"\.\w+(#\d+)?$", "", base_name(song))):
            namesakes[stem].append(song)
    for group in namesakes.values():
        links += [
            (id_of(one), id_of(other)) for one, other in itertools.combinations(group, 2) if are_twins(one, other)
        ]
    for first, second in links:
        joined = group_of[first] | group_of[second]
        group_of.update(dict.fromkeys(joined, joined))
    for song in songs:
        song["song_group"] = min(group_of[id_of(song)])[:16]

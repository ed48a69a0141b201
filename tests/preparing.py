"""What the tests of `prepare` share."""

import functools
import json
import re
import struct
from unittest import mock

import pytest
import torch

from acestep_lora.tools.audio import Recording
from acestep_lora.tools.encoders import conditioning, hints
from acestep_lora.tools.encoders.parts import stamp
from acestep_lora.tools.songs import draft_file, encoding, planning
from helpers import tone, write_audio


def stored(folder):
    names = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))["samples"]
    return {song["metadata"].get("filename"): song for song in (torch.load(folder / name) for name in names)}


def cells(output):
    return [re.split(r"  +", line) for line in output.splitlines()]


def write_texts(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes((text if isinstance(text, str) else json.dumps(text)).encode())


def write_songs(folder, *names):
    for number, name in enumerate(names, 1):
        write_audio(folder / name, tone(0.2, level=0.05 * number))


def ape_tag(key, value):
    """APEv2, with its header and its footer."""
    item = len(value).to_bytes(4, "little") + bytes(4) + key + b"\0" + value
    frame = b"APETAGEX" + struct.pack("<III", 2000, len(item) + 32, 1) + bytes(12)
    return frame + item + frame


def first_samples(encoder, audio):
    return audio[0, : audio.shape[1] // 1920 * 1920].reshape(-1, 1920)[:, :64].clone()


@functools.cache
def stamp_once(*files):
    """The tests' models never change."""
    return stamp(files)


def without_the_vae(monkeypatch):
    """It takes most of the time. The stand-in's latents are the first samples of each frame."""
    monkeypatch.setattr(encoding, "load_half", lambda *arguments: first_samples)
    monkeypatch.setattr(encoding, "encode", first_samples)
    for owner in (encoding, conditioning, hints):
        monkeypatch.setattr(owner, "stamp", lambda files: stamp_once(*files))


def forbid_encoding_audio(monkeypatch):
    monkeypatch.setattr(encoding, "encode", lambda *arguments: pytest.fail("the audio was encoded again"))


def captions(folder):
    return {name: song["metadata"]["caption"] for name, song in stored(folder).items()}


def tensors_of(song):
    return {key: value for key, value in song.items() if key != "metadata"}


def assert_same_tensors(first, second):
    torch.testing.assert_close(tensors_of(first), tensors_of(second), rtol=0, atol=0)


def as_an_earlier_release_wrote(folder, is_the_first=False):
    """Takes out what later releases add. The first recorded no song_id, and not where the fields came from."""
    (folder / "remembered.json").unlink()
    for path in folder.glob("*.pt"):
        song = torch.load(path)
        later = ["song_group", "recording_seconds", "track"]
        for key in later + ["song_id", "tag_position", "sources"] * is_the_first:
            song["metadata"].pop(key, None)
            song["metadata"]["prepared"].pop(key, None)
        torch.save(song, path)


def read_song_folder(folder, dataset_json=None, code_page=None, **flags):
    """The songs of a folder as `prepare` plans them, with its warnings. An empty file passes for a second of audio."""
    given = {"dataset_json": str(dataset_json or ""), "encoding": code_page} | flags
    with mock.patch.object(planning, "identify", lambda path, recordings: (str(path), Recording(str(path), 48000, 2))):
        plan = planning.plan_songs(planning.Request(folder, given=given))
    plan.notes.tell()
    return plan.recordings


def draft_with(**values):
    """A draft as `describe` would write it."""
    return functools.reduce(lambda draft, item: draft_file.extended(draft, *item), values.items(), draft_file.HEADER)

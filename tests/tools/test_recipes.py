"""The recipes of docs/collection.md, with their commands as they are written."""

import json

import pytest

from doc_commands import run_recipe, work_in
from helpers import tone, write_audio
from preparing import captions, stored, without_the_vae, write_songs

PAGE = "collection.md"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, audio_install, monkeypatch):
    work_in(tmp_path, audio_install, monkeypatch)
    without_the_vae(monkeypatch)


def held_out(run):
    songs = json.loads((run / "run_info.json").read_text(encoding="utf-8"))["songs"]
    return {song["name"] for song in songs if song["held_out"]}


def test_adding_songs(cli, tmp_path):
    write_songs(tmp_path / "songs", "a.wav", "b.wav", "c.wav")
    run_recipe(cli, PAGE, "Adding songs")
    learned = {path.name for path in tmp_path.glob("tensors/*.pt")} - held_out(tmp_path / "first")

    names = [f"{letter}.wav" for letter in "abcdefg"]  # a split that forgot the first run would hold out c.wav
    write_songs(tmp_path / "songs", *names)
    preparing, _ = run_recipe(cli, PAGE, "Going on")
    assert "(3 unchanged)" in preparing.out
    assert captions(tmp_path / "tensors") == dict.fromkeys(names, "mystyle, folk trio, fiddle")
    assert len(learned) == 2
    assert held_out(tmp_path / "second")
    assert not held_out(tmp_path / "second") & learned


def test_long_recordings(cli, tmp_path):
    samples = tone(250, rate=8000, hertz=[440])
    samples[:, 200 * 8000 : 201 * 8000] = 0
    write_audio(tmp_path / "sets/night.flac", samples, rate=8000)
    dry_run, _, inspection = run_recipe(cli, PAGE, "Long recordings")
    assert "night.flac#2  3:20." in dry_run.out
    assert "night.flac#2" in inspection.out
    assert [song["metadata"]["duration"] for song in stored(tmp_path / "tensors").values()] == [200, 49]


def test_validation_holds_out_all_the_pieces_of_a_recording_or_none(cli, tmp_path):
    for name, level in (("one.wav", 0.1), ("two.wav", 0.2)):
        write_audio(tmp_path / "sets" / name, tone(2.5, hertz=[443], level=level))
    cli("prepare", "sets", "--split", 1, "--instrumental", "--tensor-dir", "tensors")
    assert cli("--tensor-dir", "tensors", "--output-dir", "run", "--val-split", 0.2, "--max-steps", 1).status == 0
    first, second = ({path.name for path in tmp_path.glob(f"tensors/{name}-*.pt")} for name in ("one", "two"))
    assert min(len(first), len(second)) >= 3
    assert held_out(tmp_path / "run") in (first, second)

"""Which songs are held out as a collection grows, and the limits on a run's size."""

import json
import shutil

import pytest

from acestep_lora import InputError, train
from acestep_lora.checkpoint import write_adapter
from acestep_lora.data import NOTHING_LEARNED, check_songs, choose_held_out, open_tensor_dir
from acestep_lora.tools.adapters.reading import read_adapter
from acestep_lora.tools.synthetic import write_songs
from helpers import edit_song, stop_after


def start_of(run):
    return json.loads((run / "run_info.json").read_text())


def held_out(run):
    return {song["name"] for song in start_of(run)["songs"] if song["held_out"]}


def add_songs(songs, count, seed):
    for path in write_songs(songs.with_name(f"new_{seed}"), [20] * count, 64, seed=seed).glob("*.pt"):
        edit_song(path.rename(songs / f"new_{seed}_{path.name}"), metadata={"filename": f"new {seed} {path.stem}.wav"})


def test_learned_songs_are_never_held_out_and_the_earlier_split_is_kept(fit, songs, tmp_path):
    settings = {"val_split": 0.2, "max_steps": 1}
    adapter = fit("0", **settings).adapter_path
    for generation in (1, 2, 3):
        add_songs(songs, 5, seed=generation)
        adapter = fit(str(generation), init_from=adapter, seed=generation, **settings).adapter_path
        earlier, now = (held_out(tmp_path / str(number)) for number in (generation - 1, generation))
        assert earlier < now and all(name.startswith(f"new_{generation}_") for name in now - earlier)
        assert start_of(tmp_path / str(generation))["split_is_trusted"]


def test_a_learned_song_is_known_under_another_name_and_when_prepared_again(fit, songs, tmp_path):
    for number, path in enumerate(sorted(songs.glob("*.pt"))[:3]):
        edit_song(path, metadata={"song_id": f"audio {number}", "filename": "Secret Title.wav"})
    first = fit("first", max_steps=1).adapter_path
    assert not any(word in json.dumps(read_adapter(first).about) for word in ("song_000", "Secret", "audio 0"))
    for number, path in enumerate(sorted(songs.glob("*.pt"))):
        if number < 3:
            edit_song(path, target_latents=lambda old: old + 0.5)
        path.rename(songs / f"renamed_{number}.pt")
    add_songs(songs, 2, seed=1)
    for seed in range(3):
        fit(init_from=first, val_split=0.9, max_steps=1, seed=seed, overwrite=True)
        assert [name[:3] for name in held_out(tmp_path / "run")] == ["new"]


def test_without_new_songs_none_is_held_out_and_the_run_says_why(configure, fit, tmp_path, capsys):
    settings = {"init_from": fit("first", max_steps=1).adapter_path, "val_split": 0.2, "val_every": 1, "max_steps": 2}
    train(configure(**settings), listeners=[stop_after(1)])
    assert "no song can be held out" in capsys.readouterr().err
    assert fit(resume_from="latest", **settings).finished and not held_out(tmp_path / "run")


def test_what_someone_elses_adapter_learned_stays_unknown_down_the_line(configure, fit, songs, tmp_path):
    foreign = read_adapter(fit("first", max_steps=1).adapter_path)
    foreign.about = {}
    write_adapter(tmp_path / "foreign", foreign)
    settings = {"init_from": tmp_path / "foreign", "val_split": 0.2, "max_steps": 2}
    train(configure(**settings), listeners=[stop_after(1)])
    shutil.rmtree(tmp_path / "foreign")
    child = fit(resume_from="latest", **settings).adapter_path
    fit("grandchild", **settings | {"init_from": child})
    assert not any(start_of(tmp_path / name)["split_is_trusted"] for name in ("run", "grandchild"))
    assert held_out(tmp_path / "grandchild") == held_out(tmp_path / "run")


@pytest.mark.parametrize("learned_as", ["song_id", "recording_id"])
def test_a_learned_recording_is_not_new_when_it_is_cut_another_way(fit, songs, tmp_path, learned_as):
    for number, path in enumerate(songs.glob("*.pt")):
        edit_song(path, metadata={"song_id": f"track {number}"} | {learned_as: "live set"})
    first = fit("first", max_steps=1).adapter_path
    for number, path in enumerate(songs.glob("*.pt")):
        ids = {"song_id": f"cut {number}", "recording_id": "live set"}
        edit_song(path, target_latents=lambda old: old + 0.5, metadata=ids)
    add_songs(songs, 2, seed=1)
    fit(init_from=first, val_split=0.9, max_steps=1)
    assert [name[:3] for name in held_out(tmp_path / "run")] == ["new"]


def test_a_held_out_track_stays_held_out_though_its_recording_is_partly_learned(fit, songs, tmp_path):
    for number, path in enumerate(songs.glob("*.pt")):
        edit_song(path, metadata={"song_id": f"track {number}", "recording_id": "live set"})
    fit(init_from=fit("first", max_steps=1, val_split=0.2).adapter_path, max_steps=1, val_split=0.2)
    assert held_out(tmp_path / "run") == held_out(tmp_path / "first") != set()
    assert start_of(tmp_path / "run")["split_is_trusted"]


@pytest.mark.parametrize("old_ones_stay", [True, False])
def test_another_tools_songs_may_come_back_from_prepare(fit, songs, tmp_path, old_ones_stay):
    first = fit("first", max_steps=1).adapter_path
    add_songs(songs, 3, seed=1)
    for path in list(songs.glob("*.pt")):
        if path.name.startswith("new"):
            edit_song(path, metadata={"song_id": path.name})
        elif not old_ones_stay:
            path.unlink()
    fit(init_from=first, val_split=0.3, max_steps=1)
    assert start_of(tmp_path / "run")["split_is_trusted"] == old_ones_stay


def test_a_learned_song_under_a_held_out_name_spoils_a_resumed_verdict(fit, songs, tmp_path):
    fit(val_split=0.2, max_steps=1)
    (name,) = held_out(tmp_path / "run")
    learned = next(path for path in songs.glob("*.pt") if path.name != name)
    (songs / name).rename(tmp_path / "aside")
    learned.rename(songs / name)
    (tmp_path / "aside").rename(learned)
    fit(val_split=0.2, max_steps=2, resume_from="latest", allow_changed_songs=True)
    assert not start_of(tmp_path / "run")["split_is_trusted"]


def test_the_pieces_of_a_song_are_never_on_both_sides(dataset, tmp_path):
    pieces = write_songs(tmp_path / "pieces", [9] * 9, 64)
    for number, path in enumerate(sorted(pieces.glob("*.pt"))):
        edit_song(path, metadata={"song_id": f"song {number // 3}"})
    for seed in range(6):
        data = dataset(tensor_dir=pieces, val_split=0.3, seed=seed)
        assert len(data.held_out) == 3 and len({song.song_id for song in data.held_out}) == 1
    for path in pieces.glob("*.pt"):
        edit_song(path, metadata={"song_id": "one song"})
    with pytest.raises(InputError, match="pieces of a song stay together"):
        dataset(tensor_dir=pieces, val_split=0.3)


def test_two_trigger_words_are_recorded(fit, songs, tmp_path):
    for number, path in enumerate(sorted(songs.glob("*.pt"))):
        edit_song(path, metadata={"custom_tag": "aa" if number else "bb"})
    about = read_adapter(fit(max_steps=1).adapter_path).about
    assert "trigger" not in about and about["triggers"] == ["aa", "bb"]
    assert start_of(tmp_path / "run")["triggers"] == ["aa", "bb"]


@pytest.mark.parametrize("size", ["epochs", "max_steps", "batch_size", "gradient_accumulation", "warmup_steps"])
def test_an_absurd_size_starts_at_once(configure, songs, size):
    config = configure(keep_last=2, save_every_steps=1, preserve_dir=songs, **{size: 1e10})
    assert train(config, listeners=[stop_after(1)]).steps == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--epochs 1e15 --save-every 10", "checkpoints need"),
        ("--epochs 1e300", "at most 9223372036854775807"),
        ("--noise-draws 1e9", "at most 1000"),
        ("--dataset-repeats 10000", "at most 9999"),
        ("--dataset-repeats 9999 --song-repeats", "limit of 10,000,000"),
    ],
)
def test_an_absurd_size_is_refused_at_a_stated_limit(cli, flags, songs, words, message):
    edit_song(songs / "song_0000.pt", metadata={"repeat": 9999})
    status, _, err = cli(*flags, *words.split())
    assert status == 2 and message in err


SHARING_AUDIO = {
    "two formats": [{"filename": "s1.mp3", "song_id": "lossy"}, {"filename": "S1.flac", "song_id": "lossless"}],
    "one group": [{"song_id": "a", "song_group": "same"}, {"song_id": "b", "song_group": "same"}],
    "a track and its recording": [{"song_id": "track", "recording_id": "set"}, {"song_id": "set"}],
}


@pytest.mark.parametrize("pair", SHARING_AUDIO)
def test_what_shares_audio_stays_on_one_side(songs, pair):
    names = ["song_0000.pt", "song_0001.pt"]
    for name, metadata in zip(names, SHARING_AUDIO[pair], strict=True):
        edit_song(songs / name, metadata=metadata)
    checked = check_songs(open_tensor_dir(songs)).good
    splits = [choose_held_out(checked, share, seed, NOTHING_LEARNED) for seed in range(20) for share in (0.2, 0.4)]
    assert all(len({song.name for song in split} & set(names)) != 1 for split in splits)


def test_a_track_that_was_held_out_is_no_longer_once_its_whole_recording_is_learned(fit, songs, tmp_path):
    for number, path in enumerate(songs.glob("*.pt")):
        edit_song(path, metadata={"song_id": f"track {number}", "recording_id": "live set"})
    uncut = write_songs(tmp_path / "uncut", [50], 64, seed=7)
    edit_song(uncut / "song_0000.pt", metadata={"song_id": "live set", "filename": "set.flac"})
    fit("first", max_steps=1, val_split=0.2)
    second = fit("second", tensor_dir=uncut, init_from=tmp_path / "first/final", max_steps=1).adapter_path
    add_songs(songs, 2, seed=1)
    fit(init_from=second, val_split=0.2, max_steps=1)
    assert [name[:3] for name in held_out(tmp_path / "run")] == ["new"]


def test_no_adapter_holds_anything_of_the_songs_and_a_copy_has_an_unknown_past(fit, tmp_path):
    fit("first", val_split=0.2, ema_decay=0.5)
    learned = start_of(tmp_path / "first")["learned"]
    files = [path for path in (tmp_path / "first").rglob("*.safetensors") if path.name != "state.safetensors"]
    marks = [mark.encode() for mark in learned["songs"] + learned["held_out"]]
    assert len(files) >= 4 and marks and not any(mark in file.read_bytes() for file in files for mark in marks)
    shared = shutil.copytree(tmp_path / "first/final", tmp_path / "shared")
    for name, first in {"inside": tmp_path / "first/checkpoints/step_000004/ema", "copy": shared}.items():
        fit(name, init_from=first, val_split=0.2, max_steps=1)
        assert start_of(tmp_path / name)["split_is_trusted"] == (name == "inside")


def test_an_export_that_was_kept_from_an_earlier_run_is_not_taken_for_the_present_ones(fit, tmp_path):
    fit("first", max_steps=1)
    fit("own", init_from=tmp_path / "first/export/first", val_split=0.2, max_steps=1)
    kept = (tmp_path / "first/export/first").rename(tmp_path / "first/export/v1")
    fit("first", tensor_dir=write_songs(tmp_path / "others", [9], 64, seed=3), overwrite=True, max_steps=1)
    fit(init_from=kept, val_split=0.2, max_steps=1)
    assert [start_of(tmp_path / name)["split_is_trusted"] for name in ("own", "run")] == [True, False]

"""Tensor folders as people have them."""

import json
import math
import os
import random
import shutil
import subprocess
import unicodedata
from collections import Counter

import numpy as np
import pytest
import torch

from acestep_lora import InputError, RunError, TrainConfig, load_decoder, train
from acestep_lora.data import (
    NOTHING_LEARNED,
    UNFINISHED_PREPARE,
    check_songs,
    choose_held_out,
    draw_timestep,
    open_tensor_dir,
    song_paths,
    unpadded_tensors,
    validation_timesteps,
)
from acestep_lora.decoder import ModelConfig
from acestep_lora.tools.readers import is_being_read
from acestep_lora.tools.songs.facts import stored_sizes
from helpers import SCRIPT, checkpoint_steps, edit_song, first_update, metrics, python, same_adapter, stop_after

SIZES = ModelConfig(64, 64, 1, 1, 1)
NAMES = [f"song_000{i}.pt" for i in range(5)]
PREFIXES = ["", "./datasets/preprocessed_tensors/", "D:\\music\\tensors\\", "/kaggle/working/x/", "..\\", "\\\\nas\\a/"]


@pytest.fixture
def assert_same_run(fit):
    clean = fit("clean", epochs=1).adapter_path

    def check(**changes):
        assert same_adapter(fit(epochs=1, **changes).adapter_path, clean)

    return check


def test_a_manifest_from_another_machine(songs, assert_same_run):
    entries = [prefix + name for prefix, name in zip(PREFIXES, reversed(NAMES), strict=False)]
    text = json.dumps({"metadata": {"name": "песни"}, "samples": entries}, indent=1, ensure_ascii=False)
    (songs / "manifest.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_same_run()


@pytest.mark.parametrize("seed", range(40))
def test_any_way_of_saving_a_manifest_chooses_the_same_songs(tmp_path, seed):
    rng = random.Random(seed)
    names = sorted(f"{stem}.pt" for stem in rng.sample(["a", "B b", "é.x", "песня", "曲", "[1]", "z'", "10", "9"], 5))
    for name in names:
        (tmp_path / name).touch()
    chosen = rng.sample(names, rng.randint(1, 5))
    spellings = [str, str.upper, lambda name: unicodedata.normalize("NFD", name)]
    entries = [rng.choice(PREFIXES) + rng.choice(spellings)(name) for name in chosen]
    text = json.dumps({"samples": entries}, indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
    (tmp_path / "manifest.json").write_text(text, encoding=encoding, newline=rng.choice(["\n", "\r\n"]))
    assert [path.name for path in song_paths(tmp_path)] == sorted(chosen)

    cut = (tmp_path / "manifest.json").read_bytes()
    (tmp_path / "manifest.json").write_bytes(cut[: rng.randrange(len(cut) - 2)])
    with pytest.raises(InputError, match="manifest.json"):
        song_paths(tmp_path)


def test_a_manifest_that_is_out_of_date_gets_warnings(cli, flags, songs):
    (songs / "manifest.json").write_text(json.dumps({"samples": [*NAMES[:4], "deleted.pt"]}))
    status, out, err = cli(*flags)
    assert (
        status == 0 and "learns 4 songs" in out and "not there: deleted.pt" in err and "leaves out song_0004.pt" in err
    )


def test_litter_is_ignored(songs, assert_same_run):
    for name in ("a.tmp.pt", "a.pt.__writing__", "._a.pt", ".DS_Store", "preprocess_meta.json", "fisher_map.json"):
        (songs / name).write_text("litter")
    assert_same_run()


def test_a_folder_with_an_odd_name_behind_a_link(songs, tmp_path, monkeypatch, assert_same_run):
    odd = songs.rename(tmp_path / "my [best] songs ~ é")
    if os.name != "nt":  # there a link needs a privilege
        (tmp_path / "link [1]").symlink_to(odd)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert_same_run(tensor_dir=f"~/{odd.name if os.name == 'nt' else 'link [1]'}", output_dir="~/out [2]")


def test_other_layouts_of_the_same_values(songs, assert_same_run):
    def poison_masked_rows(rows):
        return torch.cat([rows[:20], torch.full_like(rows[20:], torch.nan)])

    def padded(value):
        return lambda old: torch.cat([torch.full_like(old[:3], value), old])

    keys = ["target_latents", "attention_mask", "encoder_hidden_states", "encoder_attention_mask", "context_latents"]
    edit_song(songs / NAMES[0], encoder_hidden_states=poison_masked_rows, metadata=...)
    edit_song(songs / NAMES[1], metadata=None, **dict.fromkeys(keys, lambda old: old[None]))
    edit_song(songs / NAMES[2], attention_mask=torch.Tensor.bool, encoder_attention_mask=torch.Tensor.long)
    edit_song(
        songs / NAMES[3],
        target_latents=lambda old: old.double().T.contiguous().T,
        encoder_attention_mask=torch.Tensor.half,
    )
    edit_song(songs / NAMES[4], target_latents=padded(torch.inf), context_latents=padded(9), attention_mask=padded(0))
    assert_same_run()


@pytest.mark.parametrize(
    ("files", "message"),
    [([], "it is empty"), (["a.wav", "b/c.MP3"], "2 audio files and no tensors"), (["inner/a.pt"], "name that folder")],
)
def test_a_wrong_folder_says_what_was_found(cli, tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    status, _, err = cli("--tensor-dir", tmp_path)
    assert status == 2 and message in err


class NeedsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_all_bad_files_are_named_at_once_before_the_weights_load(cli, flags, songs, tmp_path, monkeypatch, fit):
    clean = fit("clean", epochs=1, lr=None, alpha=128, gradient_accumulation=4).adapter_path
    edits = {
        "nan": (
            {"target_latents": lambda old: old.index_fill(0, torch.tensor(3), torch.nan)},
            "target_latents holds NaN",
        ),
        "inf": ({"encoder_hidden_states": lambda old: old / 0}, "encoder_hidden_states holds NaN or infinity"),
        "key": ({"context_latents": ...}, "no tensor context_latents"),
        "width": ({"encoder_hidden_states": lambda old: old[:, :10]}, "is 10 wide, but the model needs 64"),
        "length": ({"context_latents": lambda old: old[1:]}, "has 29 rows"),
        "masked": ({"attention_mask": torch.zeros_like}, "at least one 1"),
        "long": ({"target_latents": torch.zeros(1, 1).expand(2**40, 64)}, "over the limit of 65,536"),
        "wordy": ({"encoder_hidden_states": torch.zeros(1, 1).expand(8193, 64)}, "over the limit of 8,192"),
        "code": ({"metadata": NeedsCode(tmp_path / "ran")}, "needs code"),
    }
    for name, (changes, _) in edits.items():
        edit_song(shutil.copy(songs / NAMES[0], songs / f"{name}.pt"), **changes)
    (songs / "cut.pt").write_bytes((songs / NAMES[0]).read_bytes()[:5000])
    (songs / "empty.pt").touch()
    (songs / "lfs.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    torch.save([1], songs / "list.pt")
    messages = {name: message for name, (_, message) in edits.items()}
    messages |= {"cut": "cut off", "empty": "cut off", "lfs": "git lfs pull", "list": "holds a list"}
    with monkeypatch.context() as patch:
        patch.setattr("acestep_lora.decoder.stored_weights", lambda *arguments: pytest.fail("the weights were loaded"))
        status, _, err = cli(*flags)
    assert status == 2 and "--skip-invalid" in err and not (tmp_path / "ran").exists()
    for name, message in messages.items():
        assert any(line.startswith(f"  {name}.pt: ") and message in line for line in err.splitlines())
    assert cli(*flags, "--skip-invalid").status == 0 and same_adapter(tmp_path / "run", clean)


@pytest.mark.parametrize("by_value", [True, False])
def test_a_context_that_leaks_the_target_is_explained(cli, flags, songs, by_value):
    target = torch.load(songs / NAMES[1])["target_latents"]
    leak = {"context_latents": torch.cat([target, torch.ones_like(target)], 1)}
    edit_song(songs / NAMES[1], **leak if by_value else {"metadata": {"preprocess_mode": "lokr"}})
    status, _, err = cli(*flags)
    assert status == 0 and "song_0001.pt is the target itself" in err and "prepare" in err


def test_any_caption_on_a_cp1252_console(flags, songs, tmp_path):
    edit_song(songs / NAMES[0], metadata={"caption": "песня 曲 \x1b[2J", "custom_tag": "zz"})
    env = {"PYTHONIOENCODING": "cp1252", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "LC_ALL": "C"}
    status, out, err = python(SCRIPT, *flags, env=env)
    assert status == 0, err
    assert "zz, песня 曲" in out and "\x1b" not in out
    assert "песня 曲" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


def test_the_reference_tensors_are_good(reference):
    songs, problems, _ = check_songs(open_tensor_dir(reference / "tensors"))
    assert len(songs) == 6 and not problems and all(song.rows < stored_sizes(song).rows == 769 for song in songs)


def test_discrete_times_are_uniform_over_turbos_eight():
    rng = np.random.default_rng(0)
    counts = Counter(
        draw_timestep(rng, TrainConfig(tensor_dir="x", timestep_mode="discrete", shift=3), SIZES) for _ in range(8000)
    )
    assert sorted(counts) == pytest.approx(sorted(3 * u / (1 + 2 * u) for u in np.arange(1, 9) / 8))
    assert all(abs(count - 1000) < 110 for count in counts.values())


def test_continuous_times_are_the_larger_of_two_draws():
    rng, config = np.random.default_rng(0), TrainConfig(tensor_dir="x", timestep_mode="continuous")
    draws = np.array([draw_timestep(rng, config, SIZES) for _ in range(20000)])
    assert np.median(draws) == pytest.approx(0.54, abs=0.01)
    for t in (0.2, 0.5, 0.8):
        single = (1 + math.erf((math.log(t / (1 - t)) + 0.4) / math.sqrt(2))) / 2
        assert (draws < t).mean() == pytest.approx(single**2, abs=0.01)
    assert validation_timesteps(config, SIZES) == pytest.approx(np.quantile(draws, (np.arange(8) + 0.5) / 8), abs=0.01)


def test_a_split_must_leave_songs_to_train_on(fit):
    with pytest.raises(InputError, match="leaves none"):
        fit(val_split=0.95)


def test_a_song_that_changes_under_the_run_stops_it_after_saving(configure, songs, tmp_path):
    def edit(event):
        if event["event"] == "epoch":
            edit_song(shutil.copy(songs / "song_0000.pt", tmp_path / "new.pt"), target_latents=lambda old: old + 1)
            (tmp_path / "new.pt").replace(songs / "song_0000.pt")

    with pytest.raises(RunError, match="song_0000.pt changed during the run"):
        train(configure(epochs=4), listeners=[edit])
    assert checkpoint_steps(tmp_path / "run") == [len(metrics(tmp_path / "run"))]


def test_training_starts_no_process(configure, monkeypatch):
    train(configure("imports", max_steps=1))
    for owner, name in ((os, "fork"), (subprocess, "Popen")):
        monkeypatch.setattr(owner, name, lambda *arguments, **options: pytest.fail("a process started"), raising=False)
    assert train(configure()).finished


def test_a_manifest_of_objects_names_its_files(songs):
    (songs / "manifest.json").write_text(json.dumps({"samples": [{"filename": name, "bpm": 1} for name in NAMES[1:]]}))
    assert [path.name for path in song_paths(songs)] == NAMES[1:]


def test_a_folder_that_prepare_has_not_finished_is_refused(cli, flags, songs):
    (songs / UNFINISHED_PREPARE).mkdir()
    status, _, err = cli(*flags)
    assert status == 2 and "finish `prepare` first" in err


def test_a_run_marks_its_folders_as_in_use_and_leaves_nothing_there(configure, songs, tmp_path):
    other = shutil.copytree(songs, tmp_path / "other")
    marks = set()
    train(
        configure(max_steps=1, preserve_dir=other),
        listeners=[lambda event: event["event"] != "end" and marks.update(map(is_being_read, (songs, other)))],
    )
    assert marks == {True} and not is_being_read(songs) and sorted(os.listdir(songs)) == NAMES


def test_noise_draws_are_fresh_draws_of_the_same_song(dataset):
    single, several = (first_update(dataset(noise_draws=draws)) for draws in (1, 3))
    examples = [example for example in several if example.song == single[0].song]
    assert len({example.noise.sum().item() for example in examples}) == 3
    assert all(torch.equal(example.clean, single[0].clean) for example in examples)
    assert torch.equal(examples[0].noise, single[0].noise)


def test_a_chunk_crops_latents_and_context_together(dataset, songs):
    for path in songs.glob("*.pt"):
        edit_song(path, context_latents=lambda old: torch.arange(len(old))[:, None].expand(-1, 128).float())
    data = dataset(chunk_duration=1.0, gradient_accumulation=5)
    starts = set()
    for epoch in range(4):
        for example in first_update(data, epoch):
            whole = unpadded_tensors(torch.load(example.song.location))
            start = int(example.context[0, 0])
            assert len(example.clean) == min(25, len(whole.latents))
            assert torch.equal(example.clean, whole.latents[start : start + 25])
            assert torch.equal(example.condition, whole.condition)
            starts.add(start)
    assert len(starts) > 6


def test_turbo_shift1_trains_on_its_own_times(dataset, model, tmp_path):
    shifted = shutil.copytree(model, tmp_path / "acestep-v15-turbo-shift1")
    assert validation_timesteps(dataset(model=shifted).config, SIZES) == [eighth / 8 for eighth in range(1, 9)]


def test_the_same_audio_is_never_on_both_sides_of_a_split(dataset, songs, capsys):
    for name in NAMES[:3]:
        edit_song(shutil.copy(songs / name, songs / f"copy of {name}"), encoder_hidden_states=lambda old: old + 1)
    data = dataset()
    assert "the same audio more than once" in capsys.readouterr().err
    for seed in range(20):
        for share in (0.1, 0.4):
            held_out = [song.name for song in choose_held_out(data.songs, share, seed, NOTHING_LEARNED)]
            assert held_out and all((name in held_out) == (f"copy of {name}" in held_out) for name in NAMES[:3])


def test_a_songs_repeat_counts_only_when_asked_and_each_has_fresh_draws(dataset, songs):
    def epoch(**changes):
        return first_update(dataset(gradient_accumulation=99, **changes))

    edit_song(songs / NAMES[1], metadata={"repeat": 3})
    assert len(epoch()) == 5 and len(epoch(dataset_repeats=2)) == 10
    examples = epoch(song_repeats=True, dataset_repeats=2)
    assert Counter(example.song.name for example in examples) == dict.fromkeys(NAMES, 2) | {NAMES[1]: 6}
    assert len({example.noise.sum().item() for example in examples}) == 14
    edit_song(songs / NAMES[1], metadata={"repeat": "often"})
    assert len(epoch()) == 5
    with pytest.raises(InputError, match="song_0001.pt cannot be 'often'"):
        epoch(song_repeats=True)


def test_a_context_that_leaks_the_target_is_replaced_by_silence(configure, fit, model, songs, tmp_path):
    silence = torch.load(model / "silence_latent.pt")[0].T
    target = torch.load(songs / NAMES[1])["target_latents"]
    edit_song(songs / NAMES[1], context_latents=torch.cat([silence[: len(target)], torch.ones_like(target)], 1))
    clean = fit("clean").adapter_path
    edit_song(songs / NAMES[1], context_latents=torch.cat([target, torch.ones_like(target)], 1))
    train(configure(), listeners=[stop_after(1)])
    assert same_adapter(fit(resume_from="latest").adapter_path, clean)
    with pytest.raises(InputError, match="give the songs' folder to `prepare`"):
        train(configure("lent"), load_decoder(model))


def test_songs_of_the_other_family_are_refused(fit, songs):
    edit_song(songs / NAMES[1], metadata={"model_family": "XL"})
    with pytest.raises(InputError, match="song_0001.pt came from the XL model.*prepare"):
        fit()

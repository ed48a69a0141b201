"""The `score` command."""

import json

import pytest

from acestep_lora.speed import inference
from acestep_lora.tools.synthetic import write_songs
from helpers import edit_song, metrics
from loaders import write_random_adapter


@pytest.fixture
def score(cli, songs):
    def run(*words, tensor_dir=songs):
        status, out, err = cli(
            "score", "--tensor-dir", tensor_dir, "--precision", "fp32", "--json", "--adapter", *words
        )
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.mark.parametrize("variant", ["turbo", "xl-base"])
def test_it_agrees_with_a_runs_own_validation(fit, cli, score, install, songs, tmp_path, variant):
    run = tmp_path / "run"
    fit(model=install / f"acestep-v15-{variant}", val_split=0.4, max_steps=3, seed=7, chunk_duration=1)
    (line,) = metrics(run, "val_loss")
    draws = ["--seed", 7, "--chunk-duration", 1]
    (result,) = score(run, *draws)
    gains = {song: 100 * (1 - loss / base_loss) for song, loss, base_loss in line["by_song"]}
    assert len(gains) == 2 and {song: result["gain_by_song"][song] for song in gains} == pytest.approx(gains, abs=1e-3)
    assert result["learned_songs"] == sorted(result["gain_by_song"].keys() - gains.keys())

    out = cli("score", "--adapter", run, "--tensor-dir", songs, "--precision", "fp32", *draws).out
    gain = 1 - line["val_loss"] / line["base_val_loss"]
    assert f"On the other songs: {gain:+.2%} (noise ±{2 * line['gain_error'] / line['base_val_loss']:.2%})" in out


def test_the_gain_and_its_error_are_in_percent(fit, score, tmp_path):
    pair = write_songs(tmp_path / "pair", [30, 41], 64)
    fit(tensor_dir=pair, max_steps=2, val_every=2)  # it measures both songs
    (line,) = metrics(tmp_path / "run", "val_loss")
    (result,) = score(tmp_path / "run/export/run.safetensors", tensor_dir=pair)
    assert result["gain"] == pytest.approx(100 * (1 - line["val_loss"] / line["base_val_loss"]), abs=1e-3)
    assert result["gain_error"] == pytest.approx(100 * line["gain_error"] / line["base_val_loss"], abs=1e-3)


def test_each_adapter_at_each_strength_best_first_with_one_load(fit, score, tmp_path, monkeypatch):
    ours = fit().adapter_path
    theirs = write_random_adapter(tmp_path / "theirs", "dora")
    loads = []
    load = inference.load_packed
    monkeypatch.setattr(inference, "load_packed", lambda *arguments: loads.append(1) or load(*arguments))
    results = score(theirs, ours, "--strength", 0, 0.5, 1)
    assert len(loads) == 1 and len(results) == 6
    assert [(one["adapter"], one["strength"]) for one in results[:2]] == [(str(ours), 1), (str(ours), 0.5)]
    gains = [one["gain"] for one in results]
    assert gains == sorted(gains, reverse=True) and gains.count(0) == 2
    assert {one["adapter"] for one in results if one["learned_songs"]} == {str(ours)}


def test_learned_songs_go_by_their_audio_and_not_their_names(fit, score, songs, tmp_path):
    fit(max_steps=1)
    others = write_songs(tmp_path / "others", [30, 30], 64, seed=5)
    (songs / "song_0003.pt").rename(others / "renamed.pt")
    assert score(tmp_path / "run", tensor_dir=others)[0]["learned_songs"] == ["renamed.pt"]


def test_a_loss_that_is_not_finite_comes_last(fit, score):
    results = score(fit(max_steps=1).adapter_path, "--strength", 1e38, 1)
    assert [(one["strength"], one["gain"] is None) for one in results] == [(1, False), (1e38, True)]


def test_an_adapter_without_a_recorded_model_is_measured_on_that_of_the_songs(cli, score, install, songs, tmp_path):
    adapter = write_random_adapter(tmp_path / "theirs", "lora", rows=128, columns=80)
    status, _, err = cli("score", "--adapter", adapter, "--tensor-dir", songs, "--checkpoint-dir", install)
    assert status == 2 and "another size of model" in err
    for song in songs.glob("*.pt"):
        edit_song(song, metadata={"model": "acestep-v15-xl-base"})
    assert len(score(adapter, "--checkpoint-dir", install)) == 1

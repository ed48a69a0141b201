"""What a run with no flags does, and which save it hands over."""

import json
import math
import shutil

import pytest

from acestep_lora import InputError, TrainConfig, load_adapter, load_decoder, train
from acestep_lora.run_folder import find_adapter, is_harmful
from acestep_lora.tools.adapters.reading import read_adapter
from acestep_lora.tools.synthetic import write_songs
from helpers import ROOT, checkpoint_steps, edit_song, metrics, same_adapter, stop_after, turning_bad


@pytest.fixture
def decided(model, tmp_path):
    """The settings and the facts of a run on so many songs, which stops after one step."""

    def run(count, hints=False, metadata=None, **changes):
        folder = write_songs(tmp_path / "many", [4] * count, 64, hints=hints)
        for path in folder.glob("*.pt") if metadata else []:
            edit_song(path, metadata=metadata)
        config = TrainConfig(tensor_dir=folder, model=model, output_dir=tmp_path / "run", rank=2, **changes)
        train(config, listeners=[stop_after(1)])
        settings, info = (json.loads((tmp_path / f"run/run_{name}.json").read_text()) for name in ("config", "info"))
        return settings | info | {"held_out": sum(song["held_out"] for song in info["songs"])}

    return run


def test_twenty_songs(decided):
    run = decided(20)
    assert (run["lr"], run["target_mlp"], run["adapted_layers"]) == (3e-4, True, 22)
    assert (run["held_out"], run["val_split"]) == (2, 0.1)
    assert (run["total_steps"], run["epochs"], run["save_every"]) == (2000, 400, 40)


@pytest.mark.parametrize(("count", "held_out", "epochs"), [(1, 0, 800), (9, 0, 667), (10, 1, 667)])
def test_few_songs(decided, count, held_out, epochs):
    run = decided(count)
    assert (run["held_out"], run["epochs"]) == (held_out, epochs) and run["val_every"]


def test_many_songs_get_ten_epochs_at_least(decided):
    assert decided(30, dataset_repeats=100)["epochs"] == 10


@pytest.mark.parametrize("given", [{"target_modules": ["q_proj"]}, {"attention_type": "both"}])
def test_who_names_targets_gets_no_mlp_unasked(decided, given):
    assert decided(2, **given)["target_mlp"] is False


@pytest.mark.parametrize("hints", [False, True])
@pytest.mark.parametrize(("count", "steps"), [(3, 3), (3, 60), (3, 2000), (12, 5), (12, 25), (12, 45), (40, 500)])
def test_unasked_validation_takes_at_most_a_tenth_of_the_run(decided, count, steps, hints):
    run = decided(count, hints, max_steps=steps)
    if not run["val_every"]:
        assert not run["held_out"] and steps < 500
        return
    measurements = 1 + math.ceil(steps / run["val_every"])  # the first is of the base model
    passes = measurements * (run["held_out"] or 2) * 4 * (1 + hints)
    assert passes <= steps * run["songs_an_update"] / 10 and steps > 5


def test_pieces_of_one_recording_are_one_song_and_nothing_is_held_out(decided):
    assert decided(12, metadata={"song_id": "one recording"})["held_out"] == 0


def test_learned_songs_are_measured_and_it_changes_nothing(fit, tmp_path):
    fit(val_every=2)
    assert same_adapter(tmp_path / "run/final", fit("unmeasured").adapter_path)
    lines = metrics(tmp_path / "run", "val_loss")
    assert [line["step"] for line in lines] == [2, 4, 6]
    assert {(line["held_out"], len(line["by_song"])) for line in lines} == {(False, 2)}
    assert not metrics(tmp_path / "unmeasured", "val_loss")


def test_a_stored_run_keeps_its_recipe_when_its_first_line_is_run_again(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format_1", tmp_path / "stored"))
    began_with = json.loads((tmp_path / "stored/run/run_config.json").read_text())
    now_derived = ["lr", "target_modules", "attention_type", "target_mlp", "epochs", "max_steps", "val_split"]
    typed = {name: value for name, value in began_with.items() if name not in now_derived}
    assert train(TrainConfig(**typed | {"output_dir": "run", "resume_from": "latest"})).finished
    used = json.loads((tmp_path / "stored/run/run_config.json").read_text())
    assert [used[name] for name in now_derived] == [began_with[name] for name in now_derived]


def test_lokr_records_no_dropout(fit, tmp_path):
    about = read_adapter(fit(adapter_type="lokr", dropout=0.3, max_steps=1).adapter_path).about
    assert "dropout" not in about["settings"] | json.loads((tmp_path / "run/run_config.json").read_text())


# The model


def model_of(run):
    return json.loads((run / "run_info.json").read_text())["base_model"]["name"]


def test_the_model_is_that_of_the_first_adapter_and_of_the_checkpoint(fit, xl_model, install, tmp_path):
    fit("first", model=xl_model, max_steps=1)
    fit("first", model=None, max_steps=2, resume_from="latest")
    fit("inside", model=None, init_from=tmp_path / "first", max_steps=1)
    shared = shutil.copytree(tmp_path / "first/final", tmp_path / "shared")
    fit(model=None, init_from=shared, checkpoint_dir=install, max_steps=1)
    assert {model_of(tmp_path / name) for name in ("first", "inside", "run")} == {xl_model.name}


def test_else_it_is_that_of_the_tensors_and_else_turbo(fit, songs, xl_model, install, tmp_path):
    settings = {"model": None, "checkpoint_dir": install, "max_steps": 1}
    fit("unrecorded", **settings)
    edit_song(songs / "song_0000.pt", metadata={"model": xl_model.name})
    fit(**settings)
    assert [model_of(tmp_path / name) for name in ("unrecorded", "run")] == ["acestep-v15-turbo", xl_model.name]
    edit_song(songs / "song_0000.pt", metadata={"model": "my_merge"})
    with pytest.raises(InputError, match="made for my_merge; give its path as --model"):
        fit("unknown", **settings)


# The advised save


@pytest.mark.parametrize("val_split", [0, 0.2])
@pytest.mark.parametrize(("good_steps", "advised"), [(99, "final"), (4, "best")])
def test_the_advised_save_is_the_best_one(configure, tmp_path, val_split, good_steps, advised):
    config = configure(val_split=val_split, val_every=3, max_steps=15, lr=3e-3, scheduler_type="constant")
    result = train(config, **turning_bad(good_steps))
    assert result.adapter_path == tmp_path / "run" / advised == find_adapter(tmp_path / "run").parent


@pytest.mark.parametrize("val_split", [0, 0.2])
def test_a_run_that_did_only_harm_hands_nothing_over(configure, fit, model, tmp_path, capsys, val_split):
    result = train(configure(val_split=val_split, val_every=3), **turning_bad(0))
    assert result.finished and result.adapter_path is None and "No save is recommended" in capsys.readouterr().out
    for path in (result.adapter_path, tmp_path / "run"):
        with pytest.raises(InputError, match="worse than the base model"):
            load_adapter(load_decoder(model), path)
    with pytest.raises(InputError, match="worse than the base model"):
        fit("next", init_from=tmp_path / "run")
    assert fit("next", init_from=tmp_path / "run/final", max_steps=1).finished


def test_pruning_never_costs_the_best_save(configure, tmp_path):
    config = configure(val_every=3, max_steps=15, lr=3e-3, save_every_steps=1, keep_last=2)
    result = train(config, **turning_bad(4))
    assert checkpoint_steps(tmp_path / "run") == [14, 15] and read_adapter(result.adapter_path).about["step"] < 14


@pytest.mark.parametrize(
    ("loss", "error", "hinted_loss", "expected"),
    [(1.01, 0.001, None, True), (1.01, 0.01, None, False), (1.0001, 1e-6, None, False), (90, 80, None, True)]
    + [(1.5, 0.001, 0.9, False), (1.5, 0.001, 1.5, True)],
)
def test_what_counts_as_clearly_worse(loss, error, hinted_loss, expected):
    line = {"val_loss": loss, "base_val_loss": 1.0, "gain_error": error}
    if hinted_loss:
        line |= {"hinted_val_loss": hinted_loss, "hinted_base_val_loss": 1.0, "hinted_gain_error": error}
    assert is_harmful(line) == expected

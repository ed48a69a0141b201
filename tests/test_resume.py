import json
import random
import shutil

import pytest
import torch

from acestep_lora import InputError, train
from acestep_lora.checkpoint import read_adapter
from acestep_lora.tools.synthetic import write_model, write_songs
from helpers import (
    ROOT,
    TINY,
    checkpoint_steps,
    distance,
    edit_song,
    expected_rate,
    metrics,
    output_of,
    same_adapter,
    snapshot,
    stop_after,
)


@pytest.mark.parametrize("seed", range(24))
def test_resumed_equals_unbroken(configure, fit, tmp_path, seed):
    rng = random.Random(seed)
    choices = {
        "adapter_type": ["lora", "lokr"],
        "alpha": [4, 7, 0.3],
        "batch_size": [1, 2],
        "gradient_accumulation": [1, 2, 3],
        "precision": ["fp32", "bf16", "fp16"],
        "quantize": ["none", "int8"],
        "timestep_mode": ["discrete", "continuous"],
        "cfg_ratio": [0, 0.4],
        "chunk_duration": [None, 0.9],
        "noise_draws": [1, 2],
        "ema_decay": [0, 0.9],
        "lokr_weight_decompose": [False, True],
        "preserve_dir": [None, write_songs(tmp_path / "other", [12, 20], 64, seed=3)],
    }
    settings = {name: rng.choice(values) for name, values in choices.items()} | {"max_steps": 7}
    settings |= rng.choice([{}, {"val_split": 0.2, "val_every": 3}])
    fit("unbroken", **settings)
    for step in sorted(rng.sample(range(1, 7), 2)):
        config = configure(resume_from="latest", gradient_checkpointing=rng.random() < 0.5, **settings)
        assert train(config, listeners=[stop_after(step)]).steps == step
    fit(resume_from="latest", **settings)
    ours, theirs = tmp_path / "run", tmp_path / "unbroken"
    for part in ("final", "best", "checkpoints/step_000007"):
        assert snapshot(ours / part) == snapshot(theirs / part)
    assert metrics(ours, "step") == metrics(theirs, "step")
    assert [line["step"] for line in metrics(ours)] == list(range(1, 8))


@pytest.mark.parametrize("file", ["state.json", "state.safetensors", "adapter_model.safetensors"])
def test_latest_passes_over_a_damaged_checkpoint(fit, tmp_path, capsys, file):
    run = tmp_path / "run"
    unbroken = shutil.copytree(fit(save_every_steps=2).adapter_path, tmp_path / "unbroken")
    history, damaged = metrics(run), run / "checkpoints/step_000006" / file
    damaged.write_bytes(damaged.read_bytes()[:-20] + b"7" * 20)
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 7, "lo')
    shutil.rmtree(run / "final")
    capsys.readouterr()
    assert same_adapter(fit(resume_from="latest", save_every_steps=2).adapter_path, unbroken)
    out, err = capsys.readouterr()
    assert "step_000006 is damaged" in err and "after step 4" in out and metrics(run) == history


def test_one_command_is_safe_to_repeat(cli, flags, tmp_path):
    first = cli(*flags, "--resume-from", "latest")
    before = snapshot(tmp_path / "run/final")
    second = cli(*flags, "--resume-from", "latest")
    assert (first.status, second.status) == (0, 0) and "starting afresh" in first.out and "afresh" not in second.out
    assert snapshot(tmp_path / "run/final") == before and len(metrics(tmp_path / "run")) == 2


@pytest.mark.parametrize("path", ["nowhere", "empty", "run/final", "run/checkpoints/step_000002", "latest"])
def test_a_wrong_or_damaged_resume_path_overwrites_nothing(cli, flags, tmp_path, path):
    cli(*flags)
    (tmp_path / "empty").mkdir()
    (tmp_path / "run/checkpoints/step_000002/state.safetensors").write_bytes(b"")
    before = snapshot(tmp_path / "run")
    assert cli(*flags, "--resume-from", path if path == "latest" else tmp_path / path).status == 2
    assert snapshot(tmp_path / "run") == before


def test_more_epochs_and_a_moved_folder(fit, songs, tmp_path, capsys):
    fit()
    assert fit(resume_from="latest", epochs=4, tensor_dir=songs.rename(tmp_path / "moved")).steps == 12
    assert "The schedule changes from 6 to 12 updates" in capsys.readouterr().out
    rates = [line["lr"] for line in metrics(tmp_path / "run")[6:]]
    assert rates == pytest.approx([0.01 * expected_rate(step, 12, 100) for step in range(6, 12)])


def test_another_run_is_refused_by_its_difference(fit, songs, tmp_path):
    fit()
    before = snapshot(tmp_path / "run")
    fewer, edited = (shutil.copytree(songs, tmp_path / name) for name in ("fewer", "edited"))
    (fewer / "song_0001.pt").unlink()
    edit_song(edited / "song_0002.pt", target_latents=lambda old: old + 1)
    for change, message in [
        ({"rank": 5}, "--rank was 4 and is now 5"),
        ({"adapter_type": "lokr"}, "--adapter-type was lora"),
        ({"target_mlp": True}, "target modules differ"),
        ({"gradient_accumulation": 3}, "an update had 2 songs"),
        ({"model": write_model(tmp_path / "other", TINY, seed=9)}, "base model"),
        ({"tensor_dir": fewer}, "songs missing: song_0001.pt"),
        ({"tensor_dir": edited}, "songs changed: song_0002.pt"),
        ({"epochs": 1}, "past this run's 3 updates"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(resume_from="latest", **change)
    assert snapshot(tmp_path / "run") == before


def test_resuming_an_earlier_checkpoint_loses_no_later_one(fit, tmp_path):
    unbroken = shutil.copytree(fit(save_every_steps=2).adapter_path, tmp_path / "unbroken")
    early = tmp_path / "run/checkpoints/step_000002"
    assert same_adapter(fit("elsewhere", resume_from=early).adapter_path, unbroken)
    assert metrics(tmp_path / "elsewhere") == metrics(tmp_path / "run")
    fit(resume_from=early, lr=1e-3)
    assert same_adapter(tmp_path / "run/superseded/1/checkpoints/step_000006", unbroken)


def test_a_newer_format_is_refused(fit, tmp_path):
    fit()
    record = tmp_path / "run/checkpoints/step_000006/state.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format 99.*upgrade"):
        fit(resume_from="latest")


def test_a_run_stored_in_format_1_still_resumes(cli, tmp_path, monkeypatch):
    """The files are as a trainer of that format wrote them. Never write them again."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format_1", tmp_path / "stored"))
    assert cli("inspect", "run").status == cli("report", "run").status == 0
    assert cli("--config", "run/run_config.json", "--resume-from", "latest").status == 0
    assert checkpoint_steps(tmp_path / "stored/run") == [2, 4]
    torch.testing.assert_close(
        read_adapter("run/final").modules, read_adapter("expected").modules, atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize(
    "kind", [{"rank": 3, "layers": "1"}, {"adapter_type": "lokr", "lokr_factor": 2, "lokr_weight_decompose": True}]
)
def test_init_from_takes_the_shape_and_the_weights(configure, fit, model, kind):
    first = fit("first", **kind).adapter_path
    train(configure(init_from=first, lr=1e-9), listeners=[stop_after(1)])
    expected = output_of(model, first)
    shutil.rmtree(first)
    assert distance(output_of(model, fit(init_from=first, lr=1e-9, resume_from="latest").adapter_path), expected) < 1e-5


@pytest.mark.official_versions
@pytest.mark.parametrize("name", ["lora", "lokr", "lokr_dora"])
def test_init_from_an_official_checkpoint(fit, reference, name):
    model, first = reference / "checkpoints/acestep-v15-turbo", reference / "official_adapters" / name
    result = fit(model=model, tensor_dir=reference / "tensors", init_from=first, lr=1e-9, max_steps=1)
    assert distance(output_of(model, result.adapter_path), output_of(model, first)) < 1e-5


def test_init_from_is_not_deleted_by_overwrite(fit, tmp_path):
    first = fit().adapter_path
    with pytest.raises(InputError, match="--overwrite would delete"):
        fit(init_from=first, overwrite=True)
    assert (first / "adapter_config.json").exists()


def test_best_stays_true_across_resumes(fit, tmp_path):
    settings, run = {"val_split": 0.2, "val_every": 3, "save_every": 1, "keep_states": 9}, tmp_path / "run"
    fit(**settings)
    best = snapshot(run / "best")
    assert read_adapter(run / "best").about["step"] == 4
    fit(resume_from="latest", epochs=4, lr=1e-30, **settings)  # no better one follows
    assert snapshot(run / "best") == best
    fit("elsewhere", resume_from=run, epochs=5, **settings)
    assert read_adapter(tmp_path / "elsewhere/best").about["step"] > 8
    fit(resume_from=run / "checkpoints/step_000002", lr=30, **settings)
    assert snapshot(run / "superseded/1/best") == best != snapshot(run / "best")

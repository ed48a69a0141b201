"""What the releases computed and stored. They wrote all of format_1/; never write those files again.

Commit fd934ac wrote second_release/ and commit 6e09908 prepared/, each with the folder of its paths renamed to /stored.
Commit 9301b96 wrote the rest.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from acestep_lora import TrainConfig, train
from acestep_lora.tools.adapters.reading import read_adapter
from helpers import ROOT, adapter_vector, checkpoint_steps, distance, metrics, snapshot

STORED = ROOT / "tests/format_1"
RECORDED = {
    (folder, name): run
    for folder in ("recorded", "second_release")
    for name, run in json.loads((STORED / folder / "runs.json").read_text()).items()
}
needs_the_same_masks = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="MKL drew the dropout masks")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return tmp_path / "stored"


def flat(value):
    return [leaf for part in value for leaf in flat(part)] if isinstance(value, list) else [value]


@pytest.mark.parametrize(
    ("folder", "name"), [pytest.param(*key, marks=[needs_the_same_masks] * (key[0] != "recorded")) for key in RECORDED]
)
def test_the_same_settings_learn_the_same(stored, folder, name):
    settings = RECORDED[folder, name]["settings"]
    # CPUs round 16-bit products differently from each other.
    tolerance = 1e-4 if settings["precision"] == "fp32" else 0.05
    train(TrainConfig(**{"target_mlp": False} | settings, output_dir="new"))
    for line, expected in zip(metrics("new", "step"), RECORDED[folder, name]["history"], strict=True):
        for key, value in expected.items():
            close = [one if isinstance(one, str) else pytest.approx(one, rel=tolerance) for one in flat(value)]
            assert flat(line[key]) == close, (line["step"], key)
    expected = load_file(STORED / folder / "adapters.safetensors")[name]
    assert distance(adapter_vector("new/final"), expected) < tolerance


def test_a_stored_run_without_dropout_resumes_to_the_same_end(cli, stored):
    assert cli("--config", "run_without_dropout/run_config.json", "--resume-from", "latest").status == 0
    torch.testing.assert_close(
        read_adapter("run_without_dropout/final").modules,
        read_adapter("expected_without_dropout").modules,
        atol=1e-5,
        rtol=1e-4,
    )
    assert [line["step"] for line in metrics("run_without_dropout", "val_loss")] == [1, 2, 3, 4, 5, 6]


def test_a_stored_run_with_dropout_is_restored_whole_and_goes_on(cli, stored):
    """Its later steps have other dropout masks than that commit's, so it is held to its state."""
    assert cli("inspect", "run").status == cli("report", "run").status == 0
    words = ["--config", "run/run_config.json", "--resume-from"]
    assert cli(*words, "run", "--max-steps", 2, "--output-dir", "again").status == 0
    old, new = (stored / run / "checkpoints/step_000002" for run in ("run", "again"))
    assert snapshot(new)["state.safetensors"] == snapshot(old)["state.safetensors"]
    old_record, new_record = (json.loads((folder / "state.json").read_text()) for folder in (old, new))
    assert new_record["progress"] == old_record["progress"]
    assert cli(*words, "latest").status == 0
    assert checkpoint_steps(stored / "run") == [2, 4]


def test_a_stored_run_keeps_its_times_on_a_model_that_now_gets_others(cli, stored):
    model = (stored / "model").rename(stored / "acestep-v15-turbo-shift1")
    assert cli("--config", "run/run_config.json", "--resume-from", "latest", "--model", model).status == 0
    assert json.loads((stored / "run/run_config.json").read_text())["shift"] == 3


@needs_the_same_masks
@pytest.mark.parametrize("output_dir", [[], ["--output-dir", "again"]], ids=["resumed", "repeated"])
def test_a_run_that_began_with_the_old_defaults_keeps_them(cli, stored, output_dir):
    words = ["--config", "second_release/run/run_config.json", *(output_dir or ["--resume-from", "latest"])]
    assert cli(*words).status == 0
    final = stored / ("again" if output_dir else "second_release/run") / "final"
    assert distance(adapter_vector(final), load_file(STORED / "second_release/adapters.safetensors")["run"]) < 1e-4
    assert "learned" not in read_adapter(final).about


def test_what_an_older_adapter_records_of_its_songs_still_keeps_the_split(stored):
    shared = shutil.copytree(stored / "second_release/run/best", stored / "shared")
    train(TrainConfig(tensor_dir="songs", model="model", init_from=shared, val_split=0.3, max_steps=1, seed=5))
    then, now = (
        json.loads((stored / run / "run_info.json").read_text()) for run in ("second_release/run", "lora_output")
    )
    assert now["split_is_trusted"] and now["songs"] == then["songs"]

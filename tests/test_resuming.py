"""Resuming, and starting from an adapter."""

import json
import random
import shutil
import signal

import pytest
import torch

import acestep_lora
from acestep_lora import InputError, train
from acestep_lora.acestep_lora import Trainer
from acestep_lora.tools.adapters.reading import read_adapter
from acestep_lora.tools.synthetic import write_model, write_songs
from helpers import (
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


@pytest.mark.parametrize("seed", range(12))
def test_resumed_equals_unbroken(configure, fit, tmp_path, seed):
    rng = random.Random(seed)
    choices = {
        "adapter_type": ["lora", "dora", "lokr"],
        "scheduler_type": ["cosine", "linear", "constant"],
        "loss_weighting": ["none", "min_snr"],
        "dataset_repeats": [1, 2],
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
    settings = {name: rng.choice(values) for name, values in choices.items()} | {
        "max_steps": 7,
        "target_modules": ["q_proj"],
    }
    settings |= rng.choice([{}, {"val_split": 0.2, "val_every": 3}, {"val_every": 2}])
    fit("unbroken", **settings)
    for step in sorted(rng.sample(range(1, 7), 2)):
        plan = {"gradient_checkpointing": rng.random() < 0.5, "offload_layers": rng.choice([0, 2])}
        config = configure(resume_from="latest", **plan, **settings)
        assert train(config, listeners=[stop_after(step)]).steps == step
    fit(resume_from="latest", **settings)
    ours, theirs = tmp_path / "run", tmp_path / "unbroken"
    for part in ("final", "best", "checkpoints/step_000007"):
        assert snapshot(ours / part) == snapshot(theirs / part)
    assert metrics(ours, "step") == metrics(theirs, "step")
    assert [line["step"] for line in metrics(ours)] == list(range(1, 8))


@pytest.mark.operating_system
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
        ({"seed": 7}, "--seed was 42 and is now 7"),
        ({"adapter_type": "lokr"}, "--adapter-type was lora"),
        ({"target_mlp": False}, "target modules differ"),
        ({"gradient_accumulation": 3}, "an update had 2 songs"),
        ({"model": write_model(tmp_path / "other", TINY, seed=9)}, "base model"),
        ({"tensor_dir": fewer}, "songs missing: song_0001.pt"),
        ({"tensor_dir": edited}, "songs changed: song_0002.pt.*--allow-changed-songs"),
        ({"tensor_dir": fewer, "allow_changed_songs": True}, "songs missing: song_0001.pt"),
        ({"dataset_repeats": 2}, "repeated differently"),
        ({"epochs": 1}, "past this run's 3 updates"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(resume_from="latest", **change)
    assert snapshot(tmp_path / "run") == before


@pytest.mark.parametrize(
    "kind",
    [
        {"rank": 3, "layers": "1"},
        {"adapter_type": "dora"},
        {"adapter_type": "lokr", "lokr_factor": 2, "lokr_weight_decompose": True},
    ],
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


def test_adamw8bit_trains_and_resumes_exactly(configure, fit, tmp_path):
    pytest.importorskip("bitsandbytes")
    settings = {"optimizer_type": "adamw8bit", "rank": 64, "lr": 1e-3}  # smaller tensors would stay in 32 bits
    unbroken = fit("unbroken", **settings)
    train(configure(**settings), listeners=[lambda event: event["step"] == 2])
    assert same_adapter(fit(resume_from="latest", **settings).adapter_path, unbroken.adapter_path)
    fit("plain", **settings | {"optimizer_type": "adamw"})
    assert metrics(tmp_path / "run")[-1]["loss"] == pytest.approx(metrics(tmp_path / "plain")[-1]["loss"], rel=0.02)
    small, large = (
        (tmp_path / name / "checkpoints/step_000006/state.safetensors").stat().st_size for name in ("run", "plain")
    )
    assert small < 0.8 * large


def test_changed_songs_go_on_when_allowed_and_the_run_records_it(configure, fit, songs, tmp_path):
    train(configure(), listeners=[stop_after(2)])
    edit_song(songs / "song_0002.pt", encoder_hidden_states=lambda old: old.float() + 1e-6)
    train(configure(resume_from="latest", allow_changed_songs=True), listeners=[stop_after(4)])
    assert not json.loads((tmp_path / "run/run_config.json").read_text())["allow_changed_songs"]
    assert fit(resume_from="latest").steps == 6
    info = json.loads((tmp_path / "run/run_info.json").read_text())
    assert info["changed_songs"] == [{"step": 2, "songs": ["song_0002.pt"]}]


def test_on_resuming_what_is_unset_comes_from_the_checkpoint(configure, fit, tmp_path):
    chosen = {"lr": 0.02, "cfg_ratio": 0.4, "timestep_mode": "continuous", "shift": 2, "val_every": 1}
    train(configure(val_split=0.2, **chosen), listeners=[stop_after(1)])
    resumed = fit(val_split=0.2, resume_from="latest", **dict.fromkeys(chosen))
    assert json.loads((tmp_path / "run/run_config.json").read_text()).items() >= chosen.items()
    assert same_adapter(resumed.adapter_path, fit("unbroken", val_split=0.2, **chosen).adapter_path)


@pytest.mark.parametrize(
    ("owner", "name", "call", "saved_step"),
    [
        (Trainer, "accumulate", 4, 3),
        pytest.param(torch.amp.GradScaler, "step", 3, 3, marks=pytest.mark.operating_system),
        (acestep_lora, "step_line", 2, 2),
        (acestep_lora, "validation_pass", 19, 2),
        (Trainer, "save_adapter", 2, 2),
        pytest.param(Trainer, "save_checkpoint", 1, 2, marks=pytest.mark.operating_system),
    ],
)
def test_ctrl_c_anywhere_saves_a_whole_step_that_resumes_exactly(
    configure, fit, tmp_path, monkeypatch, owner, name, call, saved_step
):
    settings = {"val_split": 0.2, "val_every": 1, "ema_decay": 0.9, "save_every": 1, "target_modules": ["q_proj"]}
    original = getattr(owner, name)
    calls = []

    def interrupted(*arguments, **options):
        result = original(*arguments, **options)
        calls.append(1)
        if len(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return result

    events = []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        train(configure(**settings), listeners=[events.append])
    assert (events[-1]["event"], events[-1]["outcome"]) == ("end", "stopped")
    assert events[-1]["path"] == str(tmp_path / f"run/checkpoints/step_{saved_step:06d}")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    fit(resume_from="latest", **settings)
    fit("unbroken", **settings)
    assert metrics(tmp_path / "run", "step") == metrics(tmp_path / "unbroken", "step")
    assert all(
        snapshot(tmp_path / "run" / part) == snapshot(tmp_path / "unbroken" / part) for part in ("final", "best")
    )
    assert not (tmp_path / "run/superseded").exists()


def test_half_an_update_is_never_saved(configure, tmp_path, monkeypatch):
    def fail_from_now(event):
        if event["step"] == 4:
            monkeypatch.setattr(acestep_lora, "step_line", lambda *arguments, **options: 1 / 0)

    with pytest.raises(ZeroDivisionError, match="last checkpoint is .*step_000003"):
        train(configure(save_every=1), listeners=[fail_from_now])
    assert checkpoint_steps(tmp_path / "run") == [3]


def test_a_hosts_own_interrupt_handler_is_never_replaced(configure, monkeypatch):
    before = signal.signal(signal.SIGINT, lambda number, frame: None)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(signal, "signal", lambda *arguments: pytest.fail("a handler was installed"))
            assert train(configure(max_steps=1)).finished
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_prodigy_finds_a_rate_and_resumes_exactly(configure, fit, tmp_path, precision):
    pytest.importorskip("prodigyopt")
    settings = {"optimizer_type": "prodigy", "lr": None, "max_steps": 30, "precision": precision}
    fit("unbroken", **settings)
    rates = [line["lr"] for line in metrics(tmp_path / "unbroken")]
    assert max(rates) > 10 * rates[3]  # the warm-up is over by then
    train(configure(**settings), listeners=[stop_after(17)])
    fit(resume_from="latest", **settings)
    last = "checkpoints/step_000030"
    assert snapshot(tmp_path / "run" / last) == snapshot(tmp_path / "unbroken" / last)


class Slowing(torch.optim.RMSprop):
    """Keeps a number and a tensor in its groups, as schedule-free optimizers do."""

    def step(self):
        for group in self.param_groups:
            group["eps"] *= 3
            group["count"] = group.get("count", torch.zeros(())) + 1
            group["params"][0].grad /= group["count"]
        super().step()


def test_any_optimizer_put_into_the_loop_resumes_exactly(configure, fit, monkeypatch):
    monkeypatch.setattr(
        acestep_lora, "make_optimizer", lambda weights, config: Slowing(weights.values(), 1e-3, momentum=0.9)
    )
    train(configure(), listeners=[stop_after(3)])
    assert same_adapter(fit(resume_from="latest").adapter_path, fit("unbroken").adapter_path)


def test_a_changed_weight_decay_counts_on_resuming(configure, fit):
    for name in ("kept", "changed"):
        train(configure(name), listeners=[stop_after(3)])
    changed = fit("changed", resume_from="latest", weight_decay=5)
    assert not same_adapter(changed.adapter_path, fit("kept", resume_from="latest").adapter_path)


def test_an_adapter_names_only_the_trigger_words_that_it_learned(fit, songs, tmp_path):
    def retag(word):
        for path in songs.glob("*.pt"):
            edit_song(path, metadata={"caption": word, "custom_tag": word}, encoder_hidden_states=lambda old: old + 1)

    retag("mystlye")
    fit(max_steps=2)
    retag("mystyle")
    fit(max_steps=2, resume_from="latest", allow_changed_songs=True)
    assert read_adapter(tmp_path / "run/export/run").trigger_phrase == "mystlye"
    fit(max_steps=3, resume_from="latest", allow_changed_songs=True)
    assert read_adapter(tmp_path / "run/export/run").trigger_phrase == "mystlye, mystyle"

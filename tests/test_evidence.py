"""Validation, the average, and the options that learn more from few songs."""

from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file

from acestep_lora import InputError, load_adapter, load_decoder, train
from acestep_lora.acestep_lora import accumulate
from acestep_lora.checkpoint import read_adapter
from acestep_lora.data import live_tensors
from acestep_lora.objective import flow_loss
from acestep_lora.start import prepare_run
from acestep_lora.tools.synthetic import write_songs
from helpers import (
    distance,
    edit_song,
    metrics,
    output_of,
    plain_loss,
    same_adapter,
)


@pytest.fixture
def prepared(configure):
    with ExitStack() as stack:
        yield lambda name="prepared", **changes: prepare_run(configure(name, **changes), None, None, stack)


def test_validation_is_the_held_out_loss_of_the_saved_adapter_and_of_the_base(fit, prepared, model, tmp_path):
    settings = {"val_split": 0.4, "val_every": 3, "ema_decay": 0.9, "cfg_ratio": 0.5}
    result, run = fit(**settings), prepared(**settings)
    lines = metrics(tmp_path / "run", "val_loss")
    assert [line["step"] for line in lines] == [3, 4] and lines[0]["base_val_loss"] == lines[1]["base_val_loss"]
    examples = [example for batch in run.data.validation_batches(run.times.for_validation()) for example in batch]
    adapted = load_adapter(load_decoder(model), result.adapter_path)
    for decoder, key, column in ((adapted, "val_loss", 1), (load_decoder(model), "base_val_loss", 2)):
        losses = torch.stack([plain_loss(decoder, example) for example in examples]).view(2, 8)
        assert lines[-1][key] == pytest.approx(losses.mean().item(), rel=1e-5)
        assert [row[column] for row in lines[-1]["by_time"]] == pytest.approx(losses.mean(0).tolist(), rel=1e-5)
    trained = {draw[0] for line in metrics(tmp_path / "run") for draw in line["draws"]}
    assert len(trained) == 3 and not trained & {run.data.songs[number].name for number in run.data.held_out}


def test_validating_draws_nothing_from_training(fit, tmp_path):
    often, once = fit("often", val_split=0.2, val_every=1), fit("once", val_split=0.2)
    assert same_adapter(often.adapter_path, once.adapter_path)
    assert metrics(tmp_path / "often", "val_loss")[-1:] == metrics(tmp_path / "once", "val_loss")


def test_best_follows_validation_and_early_stopping_ends_the_run(configure, tmp_path):
    events = []

    def good_then_bad(*arguments):
        return flow_loss(*arguments) * (1 if len([event for event in events if "draws" in event]) < 4 else -5)

    config = configure(val_split=0.2, val_every=1, early_stop_patience=3, epochs=50, max_grad_norm=0)
    result = train(config, listeners=[events.append], loss=good_then_bad)
    best = min(metrics(tmp_path / "run", "val_loss"), key=lambda line: line["val_loss"])["step"]
    assert result.finished and result.steps == best + 3 < 20
    assert [read_adapter(tmp_path / "run" / name).about["step"] for name in ("best", "final")] == [best, best + 3]


def test_a_split_must_leave_songs_to_train_on(fit):
    with pytest.raises(InputError, match="leaves none"):
        fit(val_split=0.95)


def test_the_average_follows_its_definition(fit, prepared, tmp_path):
    result = fit(ema_decay=0.3, save_every_steps=1)
    average = prepared().adapter.export().modules
    for step in range(1, 7):
        trained = read_adapter(tmp_path / f"run/checkpoints/step_{step:06d}").modules
        decay = min(0.3, (1 + step) / (10 + step))
        for name, factors in trained.items():
            average[name] = {part: decay * average[name][part] + (1 - decay) * one for part, one in factors.items()}
    torch.testing.assert_close(read_adapter(result.adapter_path).modules, average)
    last = tmp_path / "run/checkpoints/step_000006"
    assert same_adapter(last / "ema", result.adapter_path) and same_adapter(last, fit("plain").adapter_path)
    assert any(key.startswith("average/") for key in load_file(last / "state.safetensors"))


def test_noise_draws_are_fresh_draws_of_the_same_song(prepared):
    single, several = (prepared(str(draws), noise_draws=draws).data.window(0, 0) for draws in (1, 3))
    examples = [example for batch in several.batches for example in batch if example.slot == 0]
    assert len({example.noise.sum().item() for example in examples}) == 3
    assert all(torch.equal(example.clean, single.batches[0][0].clean) for example in examples)
    assert torch.equal(examples[0].noise, single.batches[0][0].noise)


def test_a_chunk_crops_latents_and_context_together(prepared, songs):
    for path in songs.glob("*.pt"):
        edit_song(path, context_latents=lambda old: torch.arange(len(old))[:, None].expand(-1, 128).float())
    data, starts = prepared(chunk_duration=1.0, gradient_accumulation=5).data, set()
    for window in (data.window(epoch, 0) for epoch in range(4)):
        for (example,) in window.batches:
            whole, start = live_tensors(torch.load(window.songs[example.slot].path)), int(example.context[0, 0])
            assert len(example.clean) == min(25, len(whole.latents))
            assert torch.equal(example.clean, whole.latents[start : start + 25])
            assert torch.equal(example.condition, whole.condition)
            starts.add(start)
    assert len(starts) > 6


def test_preservation_adds_the_weighted_distance_to_the_base(prepared, model, tmp_path):
    run = prepared(preserve_dir=write_songs(tmp_path / "other", [20, 33, 8], 64, seed=5), preserve_weight=3, dropout=0)
    weights, window, base = list(run.adapter.parameters.values()), run.data.window(0, 0), load_decoder(model)
    for weight in weights:
        weight.data += 0.05 * torch.randn_like(weight)
    accumulate(run, flow_loss, window)
    loss = sum(plain_loss(run.model.decoder, example) for (example,) in window.batches) / 2
    for (example,) in window.preserved:
        t = torch.tensor([example.t])
        inputs = {"encoder_hidden_states": example.condition[None], "context_latents": example.context[None]}
        noisy = (t * example.noise + (1 - t) * example.clean)[None]
        loss += 3 * (run.model.decoder(noisy, t, t, **inputs)[0] - base(noisy, t, t, **inputs)[0]).square().mean() / 2
    assert len(window.preserved) == 2
    assert distance(run.state.gradient, torch.cat([one.flatten() for one in torch.autograd.grad(loss, weights)])) < 1e-4


def test_preservation_keeps_the_adapter_nearer_the_base(fit, model, tmp_path):
    other = write_songs(tmp_path / "other", [20, 33, 8], 64, seed=5)
    free, held = fit("free", epochs=6), fit("held", epochs=6, preserve_dir=other, preserve_weight=10)
    base = output_of(model)
    assert distance(output_of(model, held.adapter_path), base) < 0.6 * distance(
        output_of(model, free.adapter_path), base
    )

"""The training procedure."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import acestep_lora
from acestep_lora import InputError, RunError, load_adapter, load_decoder, train
from acestep_lora.acestep_lora import add_noise, flow_loss, make_schedule, min_snr_weight
from acestep_lora.data import Stream
from acestep_lora.run_folder import latest_valid_checkpoint
from acestep_lora.tools.adapters.reading import read_adapter
from acestep_lora.tools.synthetic import write_songs
from helpers import (
    FOREIGN,
    Command,
    Foreign,
    adapter_vector,
    checkpoint_steps,
    decoder_inputs,
    distance,
    edit_song,
    expected_rate,
    first_update,
    metrics,
    output_of,
    plain_decoder,
    plain_loss,
    resolved,
    same_adapter,
    stop_after,
)


@pytest.mark.parametrize("extra", [{}, {"chunk_duration": 0.8, "cfg_ratio": 0.5, "timestep_mode": "continuous"}])
def test_batch_1_by_4_equals_2_by_2_and_4_by_1(fit, monkeypatch, extra):
    # Under a dropped condition some gradients are pure rounding, which Adam's default eps would turn into whole steps.
    monkeypatch.setattr(acestep_lora, "AdamW", partial(torch.optim.AdamW, eps=1e-4))
    runs = [fit(str(size), batch_size=size, gradient_accumulation=4 // size, dropout=0, **extra) for size in (1, 2, 4)]
    first, *others = (adapter_vector(run.adapter_path) for run in runs)
    assert all(distance(other, first) < 1e-5 for other in others)


def test_each_epoch_has_every_song_once_in_a_new_order(fit, tmp_path):
    assert fit(epochs=3).steps == 9
    lines = metrics(tmp_path / "run")
    epochs = [[draw[0] for line in lines if line["epoch"] == epoch for draw in line["draws"]] for epoch in (1, 2, 3)]
    assert all(sorted(epoch) == [f"song_000{i}.pt" for i in range(5)] for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


def test_the_seed_decides_the_run(fit):
    assert same_adapter(fit("a").adapter_path, fit("b").adapter_path)
    assert not same_adapter(fit("c").adapter_path, fit("d", seed=1).adapter_path)


def test_one_song_gives_one_update_an_epoch(fit, tmp_path):
    assert fit(tensor_dir=write_songs(tmp_path / "one", [9], 64), gradient_accumulation=4, epochs=3).steps == 3


@pytest.mark.parametrize("kind", ["lora", "dora", "lokr"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_one_step_in_every_precision_keeps_fp32_state(fit, model, tmp_path, monkeypatch, kind, precision):
    monkeypatch.setattr("acestep_lora.data.draw_timestep", lambda *arguments: 0.5)  # other times are rounded, by design
    result = fit(adapter_type=kind, precision=precision, max_steps=1)
    assert result.steps == 1 and distance(output_of(model, result.adapter_path), output_of(model)) > 1e-4
    checkpoint = tmp_path / "run/checkpoints/step_000001"
    assert {tensor.dtype for tensor in load_file(checkpoint / "state.safetensors").values()} == {torch.float32}
    assert bool(json.loads((checkpoint / "state.json").read_text())["scaler"]) == (precision == "fp16")
    fit("exact", adapter_type=kind, max_steps=1)
    ours, exact = (metrics(tmp_path / name)[0] for name in ("run", "exact"))
    assert (ours["loss"], ours["grad_norm"]) == pytest.approx((exact["loss"], exact["grad_norm"]), rel=0.02)


def test_the_defaults_follow_the_model(fit, xl_model, tmp_path):
    fit("turbo", max_steps=1)
    fit("base", max_steps=1, model=xl_model)
    saved = [json.loads((tmp_path / name / "run_config.json").read_text()) for name in ("turbo", "base")]
    assert [(one["timestep_mode"], one["cfg_ratio"]) for one in saved] == [("discrete", 0), ("continuous", 0.15)]


def test_a_loss_of_ones_own(configure, fit, tmp_path):
    train(configure("double", max_steps=1), loss=lambda *arguments: 2 * flow_loss(*arguments))
    fit(max_steps=1)
    double, plain = metrics(tmp_path / "double")[0], metrics(tmp_path / "run")[0]
    assert (double["loss"], double["grad_norm"]) == pytest.approx((2 * plain["loss"], 2 * plain["grad_norm"]))
    with pytest.raises(RunError, match="one value for each song"):
        train(configure("scalar"), loss=lambda *arguments: flow_loss(*arguments).mean())


def test_condition_dropout_uses_the_null_row_at_its_rate(configure):
    decoder, null = Foreign(is_turbo=False), torch.full((1, 1, 64), 7.0)
    with pytest.raises(InputError, match="needs null_condition"):
        train(configure(**FOREIGN), decoder)
    train(configure(epochs=8, noise_draws=20, **FOREIGN), decoder, null)
    assert sum(torch.equal(call, null) for call in decoder.calls) / len(decoder.calls) == pytest.approx(0.15, abs=0.04)


def test_the_log_has_the_rate_that_each_step_used(fit, tmp_path):
    fit(max_steps=21)
    assert [line["lr"] for line in metrics(tmp_path / "run")] == pytest.approx(
        [0.01 * expected_rate(step, 21, 100) for step in range(21)]
    )


def test_noising_and_the_loss():
    clean, noise = torch.full((3, 4, 64), 2.0), torch.full((3, 4, 64), -2.0)
    t = torch.tensor([0, 0.25, 1])
    assert add_noise(clean, noise, t)[:, 0, 0].tolist() == [2, 1, -2]
    assert flow_loss(add_noise(clean, noise, t), clean, t).tolist() == [0, 1, 16]


def test_validating_draws_nothing_from_training(fit, tmp_path):
    fit("often", val_split=0.2, val_every=1)
    fit("once", val_split=0.2)
    assert same_adapter(tmp_path / "often/final", tmp_path / "once/final")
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


def test_preservation_keeps_the_adapter_nearer_the_base(fit, model, tmp_path):
    other = write_songs(tmp_path / "other", [20, 33, 8], 64, seed=5)
    free, held = fit("free", epochs=6), fit("held", epochs=6, preserve_dir=other, preserve_weight=10)
    base = output_of(model)
    assert distance(output_of(model, held.adapter_path), base) < 0.6 * distance(
        output_of(model, free.adapter_path), base
    )


def spoiled(frames, how):
    """A loss that goes wrong for the songs of these lengths."""

    def loss(prediction, target, t):
        if prediction.shape[1] in frames and how == "gradient":
            prediction.register_hook(lambda gradient: gradient * torch.inf)
        return flow_loss(prediction, target, t) * (torch.nan if prediction.shape[1] in frames and how == "loss" else 1)

    return loss


@pytest.mark.parametrize("how", ["loss", "gradient"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_bad_update_is_skipped_and_uses_its_songs_but_no_step(configure, tmp_path, capsys, how, precision):
    settings, loss = {"gradient_accumulation": 1, "precision": precision}, spoiled([41], how)
    result = train(configure("unbroken", **settings), loss=loss)
    out, err = capsys.readouterr()
    assert result.steps == 8 and [line["step"] for line in metrics(tmp_path / "unbroken")] == list(range(1, 9))
    if (how, precision) == ("gradient", "fp16"):
        assert out.count("The GradScaler skipped the update") == 2
    else:
        assert (
            err.count("the loss is not finite for song_0001.pt" if how == "loss" else "the gradient is not finite") == 2
        )
    train(configure(**settings), loss=loss, listeners=[stop_after(5)])
    assert same_adapter(train(configure(resume_from="latest", **settings), loss=loss).adapter_path, result.adapter_path)


@pytest.mark.parametrize(("precision", "how"), [("fp32", "loss"), ("fp16", "loss"), ("fp16", "gradient")])
def test_a_streak_stops_the_run_and_no_file_holds_nan(configure, tmp_path, precision, how):
    frames = []
    config = configure(precision=precision, epochs=100, save_every=1)
    with pytest.raises(RunError, match="--precision bf16" if precision == "fp16" else "lower --lr"):
        train(
            config, loss=spoiled(frames, how), listeners=[lambda event: event["step"] == 2 and frames.extend(range(99))]
        )
    assert checkpoint_steps(tmp_path / "run") == [2] and not (tmp_path / "run/final").exists()
    assert all(one.isfinite().all() for file in tmp_path.rglob("*.safetensors") for one in load_file(file).values())


def test_gradscalers_calibration_is_no_streak(configure, tmp_path):
    result = train(configure(precision="fp16", max_steps=2), loss=lambda *arguments: 1e5 * flow_loss(*arguments))
    record = json.loads((tmp_path / "run/checkpoints/step_000002/state.json").read_text())
    assert result.steps == 2 and record["progress"]["skipped"] > 5


@pytest.mark.official_versions
@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_training_equals_a_textbook_loop_on_stock_peft(fit, inside, model, tmp_path, kind):
    from peft import LoraConfig, get_peft_model

    settings = {"adapter_type": kind, "dropout": 0, "max_grad_norm": 0.05, "weight_decay": 0.5, "noise_draws": 2}
    result = fit(**settings)
    start = read_adapter(fit("start", **settings | {"lr": 1e-30, "max_steps": 1}).adapter_path).modules
    peft_config = LoraConfig(r=4, lora_alpha=12, use_dora=kind == "dora", target_modules=list(start))
    theirs = get_peft_model(plain_decoder(model), peft_config)
    for name, factors in start.items():
        theirs.get_submodule(name).lora_A["default"].weight.data.copy_(factors["lora_A"])
    weights = [weight for weight in theirs.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=0.5)
    lines = metrics(tmp_path / "run")
    assert [len(line["draws"]) for line in lines] == [4, 4, 2] * 2
    for line, examples in zip(lines, inside(lambda run: run.examples_by_update(), **settings), strict=False):
        loss = torch.stack([plain_loss(theirs, example) for example in examples]).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 0.05)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
        assert norm > 0.05
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
    assert distance(output_of(model, result.adapter_path), theirs(**decoder_inputs())[0]) < 1e-4


@pytest.mark.parametrize(("total", "warmup"), [(1, 100), (1, 0), (2, 100), (9, 3), (200, 5), (200, 0), (1500, 100)])
@pytest.mark.parametrize("kind", ["cosine", "linear", "constant"])
def test_the_schedule_from_the_start_and_resumed(total, warmup, kind):
    config = resolved(lr=0.5, warmup_steps=warmup, scheduler_type=kind)
    for start in (0, total // 2):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
        scheduler = make_schedule(optimizer, config, total, start)
        assert isinstance(scheduler, torch.optim.lr_scheduler.SequentialLR) == bool(warmup)
        for step in range(start, total):
            assert optimizer.param_groups[0]["lr"] == pytest.approx(0.5 * expected_rate(step, total, warmup, kind))
            optimizer.step()
            scheduler.step()


def test_min_snr_follows_its_definition_and_leaves_validation_plain(configure, fit, tmp_path):
    assert min_snr_weight(torch.tensor([0.1, 0.25, 0.5, 1.0]), 5).tolist() == pytest.approx([5 / 81, 5 / 9, 1, 1])

    def by_definition(prediction, target, t):
        snr = ((1 - t) / t) ** 2
        return flow_loss(prediction, target, t) * snr.clamp(max=0.5) / snr

    settings = {"timestep_mode": "continuous", "val_split": 0.2}
    ours = fit(loss_weighting="min_snr", snr_gamma=0.5, **settings).adapter_path
    expected = train(configure("defined", **settings), loss=by_definition).adapter_path
    assert distance(adapter_vector(ours), adapter_vector(expected)) < 1e-4
    assert distance(adapter_vector(ours), adapter_vector(fit("plain", **settings).adapter_path)) > 1e-2
    base_losses = {metrics(tmp_path / name, "val_loss")[-1]["base_val_loss"] for name in ("run", "plain")}
    assert len(base_losses) == 1


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_a_lent_fp32_decoder_computes_under_autocast(configure, model, precision, dtype):
    decoder = load_decoder(model)
    seen = set()
    decoder.layers[1].mlp.up_proj.register_forward_hook(lambda layer, inputs, out: seen.add(out.dtype))
    train(configure(precision=precision, max_steps=1, val_split=0.2), decoder)
    assert seen == {dtype}


def test_validation_is_the_held_out_loss_of_the_saved_adapter_and_of_the_base(fit, dataset, model, tmp_path):
    settings = {"val_split": 0.4, "val_every": 3, "ema_decay": 0.9, "cfg_ratio": 0.5}
    fit(**settings)
    data = dataset(**settings)
    first, last = metrics(tmp_path / "run", "val_loss")
    assert (first["step"], last["step"]) == (3, 4) and first["base_val_loss"] == last["base_val_loss"]
    examples = [example for song in data.validation_examples(hinted=False) for example in song]
    adapted = load_adapter(load_decoder(model), tmp_path / "run/final")
    tables = []
    for decoder, key, column in ((adapted, "val_loss", 1), (load_decoder(model), "base_val_loss", 2)):
        losses = torch.stack([plain_loss(decoder, example) for example in examples]).view(2, 8)
        assert last[key] == pytest.approx(losses.mean().item(), rel=1e-5)
        assert [row[column] for row in last["by_time"]] == pytest.approx(losses.mean(0).tolist(), rel=1e-5)
        assert [row[column] for row in last["by_song"]] == pytest.approx(losses.mean(1).tolist(), rel=1e-5)
        tables.append(losses)
    assert last["gain_error"] == pytest.approx((tables[1] - tables[0]).std().item() / 4, rel=1e-3)
    trained = {draw[0] for line in metrics(tmp_path / "run") for draw in line["draws"]}
    assert len(trained) == 3 and not trained & {row[0] for row in last["by_song"]}


def test_the_average_follows_its_definition(fit, inside, tmp_path):
    result = fit(ema_decay=0.3, save_every_steps=1)
    average = inside(lambda run: run.adapter.export(run.adapter.weights, {})).modules
    for step in range(1, 7):
        trained = read_adapter(tmp_path / f"run/checkpoints/step_{step:06d}").modules
        decay = min(0.3, (1 + step) / (10 + step))
        for name, factors in trained.items():
            average[name] = {part: decay * average[name][part] + (1 - decay) * one for part, one in factors.items()}
    torch.testing.assert_close(read_adapter(result.adapter_path).modules, average)
    last = tmp_path / "run/checkpoints/step_000006"
    assert same_adapter(last / "ema", result.adapter_path) and same_adapter(last, fit("plain").adapter_path)
    assert any(key.startswith("average/") for key in load_file(last / "state.safetensors"))


def test_preservation_adds_the_weighted_distance_to_the_base(inside, model, tmp_path):
    def check(run):
        weights = list(run.adapter.weights.values())
        for weight in weights:
            weight.data += 0.05 * torch.randn_like(weight)
        examples = first_update(run.data)
        run.accumulate(examples)
        assert [example.stream is Stream.PRESERVE for example in examples] == [False, False, True, True]
        loss = sum(plain_loss(run.model.decoder, example) for example in examples[:2]) / 2
        for example in examples[2:]:
            t = torch.tensor([example.t])
            inputs = {"encoder_hidden_states": example.condition[None], "context_latents": example.context[None]}
            noisy = (t * example.noise + (1 - t) * example.clean)[None]
            change = run.model.decoder(noisy, t, t, **inputs)[0] - load_decoder(model)(noisy, t, t, **inputs)[0]
            loss += 3 * change.square().mean() / 2
        expected = torch.cat([one.flatten() for one in torch.autograd.grad(loss, weights)])
        return distance(run.adapter.gradient, expected)

    other = write_songs(tmp_path / "other", [20, 33, 8], 64, seed=5)
    assert inside(check, preserve_dir=other, preserve_weight=3, dropout=0) < 1e-4


def test_divergence_exits_with_1(flags, songs, tmp_path):
    for path in songs.glob("*.pt"):
        edit_song(path, target_latents=lambda old: old * 1e6)
    command = Command([*flags, "--precision", "fp16", "--epochs", 10], tmp_path / "log")
    assert command.status() == 1 and "--precision bf16" in command.output and "Traceback" not in command.output


@pytest.mark.parametrize("kind", ["lora", "dora", "lokr"])
def test_the_hosts_random_stream_goes_on_as_if_nothing_had_trained(configure, kind):
    torch.manual_seed(5)
    drawn = []
    config = configure(adapter_type=kind, val_split=0.2, max_steps=2)
    train(config, listeners=[lambda event: drawn.append(torch.rand(()))])
    drawn.append(torch.rand(()))
    torch.manual_seed(5)
    assert drawn == [torch.rand(()) for _ in drawn]


def test_a_loss_that_draws_random_numbers_resumes_exactly(configure):
    def noisy_loss(*arguments):
        return flow_loss(*arguments) * torch.rand(())

    train(configure(), loss=noisy_loss, listeners=[stop_after(2)])
    resumed = train(configure(resume_from="latest"), loss=noisy_loss)
    assert same_adapter(resumed.adapter_path, train(configure("unbroken"), loss=noisy_loss).adapter_path)


@pytest.mark.parametrize(("how", "factor"), [("loss", 1), ("gradient", 0.5)])
def test_the_scale_falls_for_a_gradient_that_overflows_and_not_for_a_bad_loss(configure, fit, tmp_path, how, factor):
    def last_scale(result):
        last = result.adapter_path.with_name("checkpoints") / f"step_{result.steps:06d}"
        return json.loads((last / "state.json").read_text())["scaler"]["scale"]

    settings = {"gradient_accumulation": 1, "precision": "fp16", "max_steps": 8}
    spoilt = train(configure(**settings), loss=spoiled([41], how))
    skipped = latest_valid_checkpoint(tmp_path / "run").record["progress"]["skipped"]
    assert skipped and last_scale(spoilt) == last_scale(fit("good", **settings)) * factor**skipped

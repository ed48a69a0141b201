import copy
import json
import threading
from collections import Counter
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file

from acestep_lora import InputError, RunError, load_decoder, train
from acestep_lora.base_model import find_model, load_null_condition
from acestep_lora.objective import flow_loss
from acestep_lora.start import prepare_run
from acestep_lora.tools.synthetic import write_songs
from helpers import (
    FOREIGN,
    Foreign,
    adapter_vector,
    decoder_inputs,
    distance,
    metrics,
    output_of,
    plain_loss,
    same_adapter,
    stop_after,
)


@pytest.mark.official_versions
def test_training_equals_a_textbook_loop_on_stock_peft(configure, fit, model, tmp_path):
    from peft import LoraConfig, get_peft_model

    settings = {"dropout": 0, "max_grad_norm": 0.05, "weight_decay": 0.5, "noise_draws": 2}
    result = fit(**settings)
    with ExitStack() as stack:
        run = prepare_run(configure("textbook", **settings), None, None, stack)
    theirs = get_peft_model(
        load_decoder(model), LoraConfig(r=4, lora_alpha=12, target_modules=list(run.adapter.layers))
    )
    weights = [weight for weight in theirs.parameters() if weight.requires_grad]
    for weight, start in zip(weights, run.adapter.parameters.values(), strict=True):
        weight.data.copy_(start)
    optimizer, lines = torch.optim.AdamW(weights, weight_decay=0.5), metrics(tmp_path / "run")
    assert [len(line["draws"]) for line in lines] == [4, 4, 2] * 2
    for line, window in zip(lines, run.data.windows(0, 0), strict=False):
        loss = torch.stack([plain_loss(theirs, example) for batch in window.batches for example in batch]).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 0.05)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
        assert norm > 0.05
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
    assert distance(output_of(model, result.adapter_path), theirs(**decoder_inputs())[0]) < 1e-4


@pytest.mark.parametrize("extra", [{}, {"chunk_duration": 0.8, "cfg_ratio": 0.5, "timestep_mode": "continuous"}])
def test_batch_1_by_4_equals_2_by_2_and_4_by_1(fit, extra):
    runs = [fit(str(size), batch_size=size, gradient_accumulation=4 // size, dropout=0, **extra) for size in (1, 2, 4)]
    first, *others = (adapter_vector(run.adapter_path) for run in runs)
    assert all(distance(other, first) < 1e-4 for other in others)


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


@pytest.mark.parametrize("kind", ["lora", "lokr"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_one_step_in_every_precision_keeps_fp32_state(fit, model, tmp_path, monkeypatch, kind, precision):
    monkeypatch.setattr("acestep_lora.objective.TURBO_TIMES", [0.5])  # other times are rounded, by design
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


def test_the_start_and_the_end_say_what_matters(cli, flags, tmp_path):
    status, out, _ = cli(*flags, "--epochs", 3, "--log-every", 2)
    assert status == 0
    for text in (
        "in fp32 (as asked)",
        "on 5 songs",
        "6 updates",
        "800 epochs",
        "demo style, warm piano",
        "step 4/6: loss",
    ):
        assert text in out
    assert "step 3/6" not in out and "epoch 3: mean loss" in out
    assert f"Load this folder: {tmp_path / 'run' / 'final'}" in out and "INT8" in out


def test_listeners_get_plain_data_and_may_stop(configure):
    events = []
    result = train(configure(val_split=0.2, val_every=1, save_every=1), listeners=[events.append, stop_after(3)])
    assert (result.steps, result.finished, result.adapter_path.name) == (3, False, "step_000003")
    assert json.loads(json.dumps(events)) == events
    counts = Counter(event["event"] for event in events)
    assert [counts[kind] for kind in ("start", "step", "validation", "epoch", "end")] == [1, 3, 3, 1, 1]
    assert [event["step"] for event in events if event.get("kind") == "checkpoint"] == [2, 3]


def test_an_event_stops_the_run_after_saving(configure):
    stop = threading.Event()
    result = train(configure(), listeners=[lambda event: event["step"] == 2 and stop.set()], stop=stop)
    assert result.steps == 2 and (result.adapter_path / "state.json").exists()


def test_a_loss_of_ones_own(configure, fit, tmp_path):
    train(configure("double", max_steps=1), loss=lambda *arguments: 2 * flow_loss(*arguments))
    fit(max_steps=1)
    double, plain = metrics(tmp_path / "double")[0], metrics(tmp_path / "run")[0]
    assert (double["loss"], double["grad_norm"]) == pytest.approx((2 * plain["loss"], 2 * plain["grad_norm"]))
    with pytest.raises(RunError, match="one value for each song"):
        train(configure("scalar"), loss=lambda *arguments: flow_loss(*arguments).mean())


@pytest.mark.parametrize("kind", ["lora", "lokr"])
def test_a_module_that_is_not_ours_trains_one_unpadded_song_a_call(configure, tmp_path, kind):
    with torch.inference_mode():
        decoder = Foreign()
        config = configure(adapter_type=kind, batch_size=2, chunk_duration=0.8, epochs=10, val_split=0.2, **FOREIGN)
        train(config, decoder)
    last = metrics(tmp_path / "run", "val_loss")[-1]
    assert last["val_loss"] < 0.97 * last["base_val_loss"]
    assert {call.shape[1] for call in decoder.calls} == {12, 13, 14}
    assert decoder.switches == [{"use_reentrant": False}, "off"]


def test_condition_dropout_uses_the_null_row_at_its_rate(configure):
    decoder, null = Foreign(is_turbo=False), torch.full((1, 1, 64), 7.0)
    with pytest.raises(InputError, match="needs null_condition"):
        train(configure(**FOREIGN), decoder)
    train(configure(epochs=8, noise_draws=20, **FOREIGN), decoder, null)
    assert sum(torch.equal(call, null) for call in decoder.calls) / len(decoder.calls) == pytest.approx(0.15, abs=0.04)


def test_a_lent_decoder_comes_back_as_it_was_and_trains_alike_twice(configure, fit, model):
    decoder, null = load_decoder(model), load_null_condition(find_model(str(model)))
    decoder.norm_out.weight.requires_grad_()
    before, random_state = copy.deepcopy(decoder), torch.get_rng_state()
    first, second = (train(configure(name, cfg_ratio=0.3), decoder, null) for name in "ab")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert same_adapter(first.adapter_path, second.adapter_path)
    assert same_adapter(first.adapter_path, fit(cfg_ratio=0.3).adapter_path)
    with pytest.raises(ZeroDivisionError):
        train(configure("c"), decoder, loss=lambda *arguments: 1 / 0)
    assert str(decoder) == str(before) and not decoder.training
    assert [one.requires_grad for one in decoder.parameters()] == [one.requires_grad for one in before.parameters()]
    assert torch.equal(decoder(**decoder_inputs())[0], before(**decoder_inputs())[0])


def test_a_quantised_decoder_is_refused(configure):
    decoder = Foreign()
    decoder.q_proj.weight = torch.nn.Parameter(torch.ones(64, 192, dtype=torch.int8), requires_grad=False)
    with pytest.raises(InputError, match="quantised"):
        train(configure(**FOREIGN), decoder)

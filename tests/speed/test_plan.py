"""The estimate of a run's memory, the plan that follows from it, and what happens when it is wrong."""

import dataclasses
import re

import pytest
import torch

from acestep_lora import InputError, RunError, TrainConfig, train
from acestep_lora.acestep_lora import Trainer, predict
from acestep_lora.data import to_batch
from acestep_lora.decoder import empty_decoder
from acestep_lora.injection import choose_targets
from acestep_lora.runtime import CPU
from acestep_lora.speed import plan as planning
from acestep_lora.speed.batches import BatchSize
from acestep_lora.speed.plan import Plan, check_host_memory, choose_plan, remedies, training_estimate
from acestep_lora.speed.runner import Runner
from acestep_lora.tools.models import find_model
from acestep_lora.tools.synthetic import REAL_2B, REAL_XL, SMALL, config_of, write_model, write_songs
from benchmarks import cards
from helpers import ROOT, first_update, resolved, same_adapter

GIB = 2**30


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deep"), SMALL | {"num_hidden_layers": 5})


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", [{"dropout": 0.3}, {"adapter_type": "lokr", "lokr_weight_decompose": True}])
def test_checkpointed_equals_plain(fit, precision, kind):
    runs = [fit(str(on), gradient_checkpointing=on, precision=precision, **kind) for on in (False, True)]
    assert same_adapter(runs[0].adapter_path, runs[1].adapter_path)


def real_estimate(fields, shapes=20, **changes):
    decoder = empty_decoder(config_of(fields))
    config = dataclasses.replace(resolved(precision="bf16", **changes), val_every=changes.get("val_every"))
    batch = BatchSize(songs=1, frames=6000, rows=300)
    return training_estimate(decoder, choose_targets(decoder, config), batch, shapes, config, torch.device("cuda"))


def plan_for(estimate, free_gib):
    return choose_plan(estimate, int(free_gib * GIB), checkpointing=None, offloaded=None, graphs=True)


@pytest.mark.parametrize(
    ("fields", "free_gib", "changes"),
    [(REAL_2B, 3.3, {}), (REAL_XL, 7.3, {}), (REAL_XL, 5.3, {"target_mlp": False})],
    ids=["2B on 4 GB", "XL on 8 GB", "XL on 6 GB without the MLP"],
)
def test_a_small_card_fits_by_offloading(fields, free_gib, changes):
    estimate = real_estimate(fields, **changes)
    plan = plan_for(estimate, free_gib)
    assert estimate.fits(plan, free_gib * GIB)
    assert plan.recomputed == estimate.layers and plan.offloaded > 2 and not plan.graphs


def test_the_manuals_table_of_cards_is_what_the_plan_chooses():
    assert cards.table() in (ROOT / "docs/performance.md").read_text(encoding="utf-8")


def test_the_plan_gives_up_the_cheapest_thing_first():
    estimate = real_estimate(REAL_2B)
    plans = [plan_for(estimate, tenths / 10) for tenths in range(160, 20, -2)]
    stages = [(plan.recomputed > 0, plan.graphs > 0, plan.offloaded > 0) for plan in plans]
    assert list(dict.fromkeys(stages)) == [
        (False, True, False),
        (True, True, False),
        (True, False, False),
        (True, False, True),
    ]


def test_validation_and_previews_count_beside_the_graphs():
    def working(shapes=20, **changes):
        return real_estimate(REAL_2B, shapes, **changes).working(Plan(graphs=shapes))

    assert working(shapes=5) < working() < working(val_every=10) < working(sample_every=1)


@pytest.mark.parametrize(("shapes", "free_gib"), [(65, 7.3), (65, 15), (130, 11), (500, 23), (500, 80)])
def test_every_shape_gets_a_graph_while_the_memory_lasts(shapes, free_gib):
    assert plan_for(real_estimate(REAL_2B, shapes, rank=16), free_gib).graphs == shapes


def test_a_collection_too_large_for_its_graphs_keeps_as_many_as_pay():
    estimate = real_estimate(REAL_2B, shapes=500)
    plan = plan_for(estimate, 15)
    assert 250 < plan.graphs < 500 and estimate.fits(plan, 15 * GIB)
    assert not estimate.fits(dataclasses.replace(plan, graphs=plan.graphs + 1), 15 * GIB)
    huge = real_estimate(REAL_2B, shapes=5000)
    assert plan_for(huge, 80).graphs > 1000
    assert plan_for(huge, 15).recomputed == 0  # a tenth of the passes would not repay recomputing all of them


@pytest.mark.parametrize(("fields", "free_gib"), [(REAL_2B, 3.3), (REAL_2B, 5.3), (REAL_2B, 7.3), (REAL_XL, 5.3)])
def test_every_plan_leaves_room_for_previews(fields, free_gib):
    estimate = real_estimate(fields, sample_every=1)
    plan = plan_for(estimate, free_gib)
    pool = estimate.working(plan) - estimate.adapter - estimate.between_passes if plan.graphs else 0
    assert free_gib * GIB - estimate.frozen(plan) - estimate.adapter - pool > 0.6 * GIB


def test_too_little_host_memory_is_told(monkeypatch):
    monkeypatch.setattr(planning, "free_memory", lambda device: 4 * GIB)
    estimate = real_estimate(REAL_XL)
    with pytest.raises(InputError, match="GiB of host memory, and 4.0 GiB is free.*--quantize int8"):
        check_host_memory(estimate, plan_for(estimate, 5.3), torch.device("cuda"))


@pytest.mark.parametrize(
    "kind",
    [{}, {"target_mlp": False}, {"adapter_type": "dora"}, {"adapter_type": "lokr", "lokr_weight_decompose": True}]
    + [{"precision": "fp16"}]
    + [{"fast_kernels": False, "precision": precision} for precision in ("fp32", "bf16", "fp16")],
    ids=str,
)
def test_the_estimate_is_a_little_above_what_a_layer_keeps(inside, deep_model, tmp_path, kind):
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def ratio(run):
        batch = to_batch(first_update(run.data)[0], None, CPU)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            predict(run.model, batch)
        for weight in run.model.decoder.parameters():
            kept.pop(weight.untyped_storage().data_ptr(), None)
        empty = empty_decoder(find_model(str(deep_model)).config)
        estimate = training_estimate(empty, list(run.adapter.layers), BatchSize(1, 1000, 100), 1, run.config, CPU)
        return estimate.layers * estimate.layer_kept / sum(storage.nbytes() for storage in kept.values())

    songs = write_songs(tmp_path / "long", [1000], 64, rows=100)
    assert 1 <= inside(ratio, tensor_dir=songs, model=deep_model, **kind) < 1.35


def test_the_plan_gets_leaner_as_memory_shrinks_and_changes_nothing(fit, deep_model, monkeypatch, capsys):
    expected = fit("roomy", model=deep_model, max_steps=1).adapter_path
    capsys.readouterr()
    free = 5_000_000
    monkeypatch.setattr(planning, "free_memory", lambda device: free)
    monkeypatch.setattr(planning, "has_own_memory", lambda device: True)
    plans = []
    with pytest.raises(InputError, match="does not fit.*--quantize int8.*--chunk-duration.*--no-target-mlp"):
        while free := int(free * 0.88):
            assert same_adapter(fit(str(free), model=deep_model, max_steps=1).adapter_path, expected)
            told = re.search(r"checkpointing (\d) of 5 layers(?: and offloading (\d))?", capsys.readouterr().out)
            plans.append((int(told[1]), int(told[2] or 0)))
    assert plans == sorted(plans) and (plans[0], plans[-1]) == ((0, 0), (5, 5)) and len(set(plans)) > 3


def test_a_lack_of_memory_tightens_the_plan_at_the_start_or_later(fit, configure, deep_model, tmp_path, monkeypatch):
    unbroken = fit("unbroken", model=deep_model, max_steps=4).adapter_path
    recomputing = Runner.recomputing
    enough = Plan(recomputed=4)

    def short_of_memory(runner, number, forward, x, *inputs):
        is_too_much = runner.plan.recomputed < enough.recomputed or runner.plan.offloaded < enough.offloaded
        if number == 3 and x.shape[1] >= (28 if not enough.offloaded else 0) and is_too_much:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return recomputing(runner, number, forward, x, *inputs)

    def take_memory(event):
        if event["step"] == 2:
            enough.offloaded = 4

    monkeypatch.setattr(Runner, "recomputing", short_of_memory)
    monkeypatch.setattr(planning, "has_own_memory", lambda device: True)
    with pytest.raises(InputError, match="longest song, song_0003.pt.*--gradient-checkpointing"):
        fit(model=deep_model, gradient_checkpointing=False)
    assert not (tmp_path / "run/metrics.jsonl").exists()
    result = train(configure(model=deep_model, max_steps=4), listeners=[take_memory])
    assert same_adapter(result.adapter_path, unbroken)


def test_adamw8bit_is_not_advised_on_a_mac():
    config = TrainConfig(tensor_dir="unused")
    assert "adamw8bit" in remedies(config, CPU)
    assert "adamw8bit" not in remedies(config, torch.device("mps"))


@pytest.mark.parametrize(
    "kind",
    [{}, {"target_mlp": False}, {"adapter_type": "lokr", "ema_decay": 0.9}, {"optimizer_type": "prodigy", "lr": 1}],
    ids=str,
)
def test_the_estimate_counts_the_adapter_and_all_of_its_optimizers_state(configure, kind):
    if kind.get("optimizer_type"):
        pytest.importorskip("prodigyopt")
    with Trainer(configure(max_steps=1, **kind)) as trainer:
        trainer.step()
    adapter, config = trainer.adapter, trainer.config
    state = [one for values in trainer.optimizer.state.values() for one in values.values()]
    tensors = [*adapter.weights.values(), adapter.gradient, *adapter.ema.values(), *state]
    held = sum(one.nbytes for one in tensors if torch.is_tensor(one) and one.ndim)
    empty = empty_decoder(trainer.model.sizes)
    estimate = training_estimate(empty, list(adapter.layers), BatchSize(1, 56, 14), 1, config, CPU)
    assert 1 <= estimate.adapter / held < 1.15  # Prodigy keeps no copy of a weight that starts as zeros


def test_where_only_the_smaller_adapter_fits_the_refusal_names_it(cli, flags, monkeypatch):
    monkeypatch.setattr(planning, "free_memory", lambda device: 20 * 2**20)
    refused = cli(*flags, "--rank", 512)
    assert refused.status == 2 and "does not fit in memory" in refused.err and "--no-target-mlp" in refused.err
    assert cli(*flags, "--rank", 512, "--no-target-mlp").status == 0


@pytest.mark.parametrize("changes", [{"target_mlp": False}, {"target_mlp": True, "init_from": "an adapter"}], ids=str)
def test_the_smaller_adapter_is_not_advised_where_the_flag_would_change_nothing(changes):
    assert "--no-target-mlp" in remedies(TrainConfig(tensor_dir="unused", target_mlp=True), CPU)
    assert "--no-target-mlp" not in remedies(TrainConfig(tensor_dir="unused", **changes), CPU)


def test_a_lack_of_memory_that_no_plan_mends_ends_the_run_with_its_last_step_saved(configure, tmp_path):
    steps = []

    def loss(prediction, target, t):
        if steps:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return (prediction - target).square().mean((1, 2))

    with pytest.raises(RunError, match="out of memory during training.*--no-target-mlp") as caught:
        train(configure(), loss=loss, listeners=[lambda event: event["event"] == "step" and steps.append(event)])
    assert caught.value.__notes__ == [f"The last checkpoint is {tmp_path / 'run/checkpoints/step_000001'}."]


def test_on_rocm_a_plain_pass_counts_beside_the_graphs(monkeypatch):
    on_nvidia = real_estimate(REAL_2B)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    one_pass = on_nvidia.working(Plan()) - on_nvidia.adapter
    assert real_estimate(REAL_2B).working(Plan(graphs=20)) == on_nvidia.working(Plan(graphs=20)) + one_pass

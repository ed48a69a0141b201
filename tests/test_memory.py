"""Int8, recomputing, offloading and the plan."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F

from acestep_lora import InputError, TrainConfig, load_decoder, memory, train
from acestep_lora.acestep_lora import predict, windows
from acestep_lora.data import to_batch
from acestep_lora.decoder import Decoder, empty_decoder, load_model
from acestep_lora.injection import choose_targets
from acestep_lora.settings import CPU
from acestep_lora.speed.batches import BatchSize
from acestep_lora.speed.loading import PackedLinear
from acestep_lora.tools.models import find_model
from acestep_lora.tools.synthetic import REAL_2B, REAL_XL, SMALL, config_of, write_model, write_songs
from helpers import (
    assert_alike,
    decoder_inputs,
    distance,
    metrics,
    output_of,
    same_adapter,
)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", [{"dropout": 0.3}, {"adapter_type": "lokr", "lokr_weight_decompose": True}])
def test_checkpointed_equals_plain(fit, precision, kind):
    runs = [fit(str(on), gradient_checkpointing=on, precision=precision, **kind) for on in (False, True)]
    assert same_adapter(runs[0].adapter_path, runs[1].adapter_path)


def test_int8_is_close_and_a_quarter_of_the_size(model):
    decoder = load_model(find_model(str(model)), CPU, torch.float32, int8=True, offloaded=0).decoder
    assert 0 < distance(decoder(**decoder_inputs())[0], output_of(model)) < 0.03
    assert {layer.weight.dtype for layer in decoder.layers.modules() if isinstance(layer, torch.nn.Linear)} == {
        torch.int8
    }


def test_int8_equals_its_unpacked_weight_and_keeps_no_copy_of_it():
    layer = PackedLinear(torch.randn(6, 8).index_fill(0, torch.tensor(2), 0), True, torch.float32)
    assert_alike(layer, lambda x: F.linear(x, layer.weight.float() * layer.row_scales), (3, 8))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        out = layer(torch.randn(3, 8, requires_grad=True))
    kept = [*saved, *(value for value in vars(out.grad_fn).values() if isinstance(value, torch.Tensor))]
    assert [tensor.dtype for tensor in kept if tensor.numel() >= 48] == [torch.int8]


@pytest.mark.parametrize("kind", ["lora", "lokr"])
def test_an_adapter_trained_on_int8_works_on_the_plain_model(fit, model, kind):
    int8, plain = (fit(how, adapter_type=kind, quantize=how).adapter_path for how in ("int8", "none"))
    base = output_of(model)
    assert 0 < distance(output_of(model, int8) - base, output_of(model, plain) - base) < 0.3


GIB = 2**30


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deep"), SMALL | {"num_hidden_layers": 5})


@pytest.mark.parametrize(
    "settings",
    [
        {"offload_layers": 99, "gradient_checkpointing": True, "precision": "bf16", "ema_decay": 0.9},
        {"offload_layers": 4, "gradient_checkpointing": False, "adapter_type": "dora", "layers": "1-2"},
        {"offload_layers": 3, "quantize": "int8", "adapter_type": "lokr", "lokr_weight_decompose": True},
        {"offload_layers": 1, "quantize": "int8", "adapter_type": "dora", "target_mlp": True},
    ],
    ids=str,
)
def test_offloaded_equals_resident(fit, deep_model, songs, tmp_path, settings):
    settings = settings | {"model": deep_model, "val_split": 0.2, "preserve_dir": songs, "max_steps": 2}
    offloaded = fit(**settings)
    resident = fit("resident", **settings | {"offload_layers": 0})
    assert same_adapter(offloaded.adapter_path, resident.adapter_path)
    assert metrics(tmp_path / "run", "step") == metrics(tmp_path / "resident", "step")


def test_offloaded_layers_share_two_slots(inside, deep_model):
    def storages(run):
        matrices = [layer.mlp.up_proj.weight for layer in run.model.decoder.layers]
        return len({matrix.untyped_storage().data_ptr() for matrix in matrices})

    assert [inside(storages, model=deep_model, offload_layers=count) for count in (0, 4, 99)] == [5, 3, 2]


def test_offloaded_layers_load_straight_to_the_host(deep_model):
    model = load_model(find_model(str(deep_model)), torch.device("meta"), torch.bfloat16, int8=False, offloaded=3)
    homes = [{weight.device.type for weight in layer.parameters()} for layer in model.decoder.layers]
    assert homes == [{"cpu"}] * 3 + [{"meta"}] * 2


def test_memory_that_cannot_be_pinned_is_copied_more_slowly(model, monkeypatch, capsys):
    def refuse(tensor):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch.Tensor, "pin_memory", refuse)
    offload = memory.Offload(CPU)
    offload.pins = True
    for layer in load_decoder(model).layers:
        offload.add(layer)
    assert len(offload.stored) == 2 and capsys.readouterr().err.count("cannot be pinned") == 1


def real_needs(fields, shapes=20, **changes):
    with torch.device("meta"):
        decoder = Decoder(config_of(fields))
    config = TrainConfig(tensor_dir="unused", precision="bf16", **changes)
    load = BatchSize(songs=1, frames=6000, rows=300)
    return memory.training_needs(decoder, choose_targets(decoder, config), load, shapes, config, torch.device("cuda"))


def plan_for(needs, free_gib):
    return memory.choose_plan(needs, int(free_gib * GIB), checkpointing=None, offloaded=None, graphs=True)


@pytest.mark.parametrize(("fields", "free_gib"), [(REAL_2B, 3.3), (REAL_XL, 5.3)], ids=["2B on 4 GB", "XL on 6 GB"])
def test_a_small_card_needs_no_flag(fields, free_gib):
    needs = real_needs(fields)
    plan = plan_for(needs, free_gib)
    assert (
        needs.fits(plan, free_gib * GIB) and plan.recomputed == needs.layers and plan.offloaded > 2 and not plan.graphs
    )


def test_the_plan_gives_up_the_cheapest_thing_first():
    needs = real_needs(REAL_2B)
    plans = [plan_for(needs, tenths / 10) for tenths in range(160, 20, -2)]
    stages = [(plan.recomputed > 0, plan.graphs > 0, plan.offloaded > 0) for plan in plans]
    assert list(dict.fromkeys(stages)) == [
        (False, True, False),
        (True, True, False),
        (True, False, False),
        (True, False, True),
    ]


def test_validation_and_previews_count_beside_the_graphs():
    def working(shapes=20, **changes):
        return real_needs(REAL_2B, shapes, **changes).working(memory.Plan(graphs=shapes))

    assert working(shapes=5) < working() < working(val_split=0.1) < working(sample_every=1)


@pytest.mark.parametrize(("shapes", "free_gib"), [(65, 7.3), (65, 15), (130, 11), (500, 23), (500, 80)])
def test_every_shape_gets_a_graph_while_the_memory_lasts(shapes, free_gib):
    assert plan_for(real_needs(REAL_2B, shapes, rank=16), free_gib).graphs == shapes


def test_a_collection_too_large_for_its_graphs_keeps_as_many_as_pay():
    needs = real_needs(REAL_2B, shapes=500)
    plan = plan_for(needs, 15)
    assert 250 < plan.graphs < 500 and needs.fits(plan, 15 * GIB)
    assert not needs.fits(dataclasses.replace(plan, graphs=plan.graphs + 1), 15 * GIB)
    huge = real_needs(REAL_2B, shapes=5000)
    assert plan_for(huge, 80).graphs > 1000
    assert plan_for(huge, 15).recomputed == 0  # a tenth of the passes would not repay recomputing all of them


@pytest.mark.parametrize(("fields", "free_gib"), [(REAL_2B, 3.3), (REAL_2B, 5.3), (REAL_2B, 7.3), (REAL_XL, 5.3)])
def test_every_plan_leaves_room_for_previews(fields, free_gib):
    needs = real_needs(fields, sample_every=1)
    plan = plan_for(needs, free_gib)
    pool = needs.working(plan) - needs.adapter - needs.between_passes if plan.graphs else 0
    assert free_gib * GIB - needs.frozen(plan) - needs.adapter - pool > 0.6 * GIB


def test_too_little_host_memory_is_told(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 4 * GIB)
    needs = real_needs(REAL_XL)
    with pytest.raises(InputError, match="GiB of host memory, and 4.0 GiB is free.*--quantize int8"):
        memory.check_host_memory(needs, plan_for(needs, 5.3), torch.device("cuda"))


@pytest.mark.parametrize(
    "kind",
    [{}, {"target_mlp": True}, {"adapter_type": "dora"}, {"adapter_type": "lokr", "lokr_weight_decompose": True}]
    + [{"precision": "fp16"}],
    ids=str,
)
def test_the_estimate_is_a_little_above_what_a_layer_keeps(inside, deep_model, tmp_path, kind):
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def ratio(run):
        batch = to_batch(next(windows(run.data, 0, 0)).batches[0], None, CPU)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            predict(batch, run.model)
        for weight in run.model.decoder.parameters():
            kept.pop(weight.untyped_storage().data_ptr(), None)
        empty = empty_decoder(find_model(str(deep_model)).config)
        needs = memory.training_needs(empty, list(run.adapter.layers), BatchSize(1, 1000, 100), 1, run.config, CPU)
        return needs.layers * needs.layer_kept / sum(storage.nbytes() for storage in kept.values())

    songs = write_songs(tmp_path / "long", [1000], 64, rows=100)
    assert 1 <= inside(ratio, tensor_dir=songs, model=deep_model, **kind) < 1.35


def test_the_plan_gets_leaner_as_memory_shrinks_and_changes_nothing(fit, deep_model, monkeypatch, capsys):
    expected = fit("roomy", model=deep_model, max_steps=1).adapter_path
    capsys.readouterr()
    free = 5_000_000
    monkeypatch.setattr(memory, "free_memory", lambda device: free)
    monkeypatch.setattr(memory, "has_own_memory", lambda device: True)
    plans = []
    with pytest.raises(InputError, match="does not fit.*--quantize int8.*--chunk-duration"):
        while free := int(free * 0.88):
            assert same_adapter(fit(str(free), model=deep_model, max_steps=1).adapter_path, expected)
            told = re.search(r"checkpointing (\d) of 5 layers(?: and offloading (\d))?", capsys.readouterr().out)
            plans.append((int(told[1]), int(told[2] or 0)))
    assert plans == sorted(plans) and (plans[0], plans[-1]) == ((0, 0), (5, 5)) and len(set(plans)) > 3


def test_a_lack_of_memory_tightens_the_plan_at_the_start_or_later(fit, configure, deep_model, tmp_path, monkeypatch):
    unbroken = fit("unbroken", model=deep_model, max_steps=4).adapter_path
    recomputing = memory.Runner.recomputing
    enough = memory.Plan(recomputed=4)

    def short_of_memory(runner, number, forward, x, *inputs):
        is_too_much = runner.plan.recomputed < enough.recomputed or runner.plan.offloaded < enough.offloaded
        if number == 3 and x.shape[1] >= (28 if not enough.offloaded else 0) and is_too_much:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return recomputing(runner, number, forward, x, *inputs)

    def take_memory(event):
        if event["step"] == 2:
            enough.offloaded = 4

    monkeypatch.setattr(memory.Runner, "recomputing", short_of_memory)
    monkeypatch.setattr(memory, "has_own_memory", lambda device: True)
    with pytest.raises(InputError, match="longest song, song_0003.pt.*--gradient-checkpointing"):
        fit(model=deep_model, gradient_checkpointing=False)
    assert not (tmp_path / "run/metrics.jsonl").exists()
    result = train(configure(model=deep_model, max_steps=4), listeners=[take_memory])
    assert same_adapter(result.adapter_path, unbroken)


def test_adamw8bit_is_not_advised_on_a_mac():
    config = TrainConfig(tensor_dir="unused")
    assert "adamw8bit" in memory.remedies(config, CPU)
    assert "adamw8bit" not in memory.remedies(config, torch.device("mps"))

"""Whole runs on the fast engine, against plainer ones."""

import contextlib
import dataclasses
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import acestep_lora
from acestep_lora import InputError, load_decoder, train
from acestep_lora.acestep_lora import Engine, training_pass, validation_pass
from acestep_lora.decoder import Attend, Layer, Mlp, Norm
from acestep_lora.speed import kernels
from acestep_lora.speed.batches import stacked
from acestep_lora.speed.trainer_hooks import HOOKS
from helpers import adapter_vector, distance, edit_song, first_update, metrics, same_adapter


@pytest.mark.parametrize(
    "kind",
    [
        {"batch_size": 3, "chunk_duration": 0.8, "cfg_ratio": 0.3},
        {"adapter_type": "dora", "ema_decay": 0.9},
        {"adapter_type": "lokr", "lokr_weight_decompose": True},
    ],
    ids=str,
)
def test_the_fast_engine_learns_what_the_plain_one_does(fit, songs, tmp_path, monkeypatch, kind):
    settings = kind | {"dropout": 0, "val_split": 0.2, "preserve_dir": songs, "max_steps": 3}
    fit("fast", **settings)
    monkeypatch.setitem(HOOKS, "Engine", Engine)
    fit("plain", **settings)
    assert 0 < distance(adapter_vector(tmp_path / "fast/final"), adapter_vector(tmp_path / "plain/final")) < 1e-3
    for key in ("loss", "grad_norm", "val_loss"):
        fast, plain = ([line[key] for line in metrics(tmp_path / name, key)] for name in ("fast", "plain"))
        assert fast and fast == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize("kind", [{"dropout": 0.3, "gradient_checkpointing": True}, {"adapter_type": "lokr"}], ids=str)
def test_compile_serves_every_length_and_learns_the_same(configure, fit, songs, monkeypatch, kind):
    edit_song(songs / "song_0000.pt", encoder_attention_mask=torch.arange(769) < 45)  # more rows than any has tokens
    torch._dynamo.reset()
    counts = []
    stats = torch._dynamo.utils.counters["stats"]
    stats.clear()
    # The same tracing as the default backend's, without a C++ compiler.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    settings = {"epochs": 1, "gradient_accumulation": 1, "target_modules": ["k_proj"], **kind}
    compiled = train(
        configure(compile=True, **settings), listeners=[lambda event: counts.append(stats["unique_graphs"])]
    )
    assert set(counts) == {2}  # a sliding layer and a full one, both before the first step
    assert distance(adapter_vector(compiled.adapter_path), adapter_vector(fit("plain", **settings).adapter_path)) < 1e-3


def test_a_failure_of_the_compiler_is_told_before_training(fit, monkeypatch):
    def without_a_compiler(graph, inputs):
        raise RuntimeError("No working C++ compiler found")

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=without_a_compiler))
    with pytest.raises(InputError, match=r"(?s)--compile failed here.*No working C\+\+ compiler.*leave it out"):
        fit(compile=True, target_modules=["k_proj"])


# The way back to plain


def classes_during(config, decoder):
    seen = []
    train(config, decoder, listeners=[lambda event: seen.append({type(module) for module in decoder.modules()})])
    return seen[0]


def test_without_fast_kernels_the_plain_decoder_trains_and_learns_the_same(configure, fit, model, tmp_path):
    decoder = load_decoder(model)
    before = [type(module) for module in decoder.modules()]
    during = classes_during(configure(fast_kernels=False), decoder)
    assert {Attend, Layer, Mlp, Norm} < during and not any(kind.__module__ == kernels.__name__ for kind in during)
    assert [type(module) for module in decoder.modules()] == before
    assert 0 < distance(adapter_vector(tmp_path / "run"), adapter_vector(fit("fast").adapter_path)) < 1e-3


def test_the_flag_never_reaches_a_fast_kernel(cli, flags, monkeypatch):
    for kind in (kernels.LeanNorm, kernels.LeanSwiglu, kernels.LeanGatedAdd, kernels.BlockedAttend):
        monkeypatch.setattr(kind, "forward", None)
    assert cli(*flags, "--no-fast-kernels").status == 0


class NoisyMlp(Mlp):
    def swiglu(self, gate, up):
        return F.dropout(super().swiglu(gate, up), 0.5)


def test_a_callers_subclass_trains_as_it_is_with_checkpointing_too(configure, fit, model, tmp_path):
    decoder = load_decoder(model)
    decoder.layers[0].mlp.__class__ = NoisyMlp
    for name, checkpointing in (("run", False), ("checkpointed", True)):
        assert NoisyMlp in classes_during(configure(name, gradient_checkpointing=checkpointing), decoder)
    assert type(decoder.layers[0].mlp) is NoisyMlp and same_adapter(tmp_path / "run", tmp_path / "checkpointed")
    assert distance(adapter_vector(tmp_path / "run"), adapter_vector(fit("stock").adapter_path)) > 0.01


def test_a_forward_that_the_host_set_runs_and_comes_back(configure, model):
    decoder = load_decoder(model)
    calls = []
    original = decoder.layers[1].forward

    def hosts_forward(*inputs):
        calls.append(torch.is_grad_enabled())
        return original(*inputs)

    decoder.layers[1].forward = hosts_forward
    train(configure(max_steps=1), decoder)
    assert any(calls) and decoder.layers[1].forward is hosts_forward and "forward" not in vars(decoder.layers[0])


class OneDevice(TorchDispatchMode):
    """The meta device lets a CPU tensor join in where a GPU would refuse it. Reading a value fails there anyway."""

    operations = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [one for one in tree_leaves([args, kwargs]) if isinstance(one, torch.Tensor)]
        devices = {one.device.type for one in tensors if one.ndim and one.numel()}
        assert devices <= {"meta"}, operation
        self.operations += 1
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [{"adapter_type": "dora"}, {"adapter_type": "lokr", "lokr_weight_decompose": True}])
def test_no_pass_touches_the_cpu_or_waits_for_the_device(inside, monkeypatch, kind):
    meta = torch.device("meta")
    monkeypatch.setattr(acestep_lora, "autocast", lambda model: contextlib.nullcontext())

    def count_operations(run):
        run.model = dataclasses.replace(run.model, decoder=run.model.decoder.to(meta), device=meta)
        for layer in run.adapter.layers.values():
            layer.mask = run.engine.dropout.mask.to(meta)
        batch = stacked(first_update(run.data)[:2], run.model.null_condition, meta, {})
        with OneDevice() as watched:
            assert training_pass(run, batch).is_meta
            assert training_pass(run, batch._replace(is_preserved=True)).is_meta
            assert validation_pass(run, batch).is_meta
        return watched.operations

    settings = {"batch_size": 2, "chunk_duration": 0.9, "cfg_ratio": 0.5, "quantize": "int8", "layers": "1"}
    assert inside(count_operations, gradient_checkpointing=True, loss_weighting="min_snr", **settings, **kind) > 1000

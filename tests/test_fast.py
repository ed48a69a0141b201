"""Each fast path against the plain one."""

import contextlib
import dataclasses
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import acestep_lora
from acestep_lora import fast, load_decoder, train
from acestep_lora.acestep_lora import flow_loss, make_scaler, preservation_pass, training_pass, validation_pass, windows
from acestep_lora.data import to_batch
from acestep_lora.decoder import Attend, Layer, Mlp, Norm
from helpers import (
    adapter_vector,
    assert_alike,
    decoder_inputs,
    distance,
    edit_song,
    output_and_gradient,
    plain_decoder,
    same_adapter,
)


@pytest.mark.parametrize("sharpness", [1, 10])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_over_few_keys_is_as_exact_as_the_fused_kernel(sharpness, masked):
    torch.manual_seed(0)
    inputs = [(size * torch.randn(2, 4, 200, 128)).bfloat16().requires_grad_() for size in (sharpness, 1, 1)]
    mask = torch.full((2, 1, 200, 200), -torch.inf).triu(9).bfloat16() if masked else None
    weights = torch.randn(2, 4, 200, 128).bfloat16()
    exact = F.scaled_dot_product_attention(*(one.double() for one in inputs), mask if mask is None else mask.double())
    outputs = fast.attend_by_products(*inputs, mask), F.scaled_dot_product_attention(*inputs, mask), exact
    assert not torch.equal(outputs[0], outputs[1])
    results = [[out, *torch.autograd.grad(out, inputs, weights.to(out.dtype))] for out in outputs]
    for ours, fused, truth in zip(*results, strict=True):
        assert distance(ours, truth) < 2 * distance(fused, truth)


def test_no_tensor_grows_with_the_square_of_the_length(model):
    class Largest(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.values = max(self.values, result.numel())
            return result

    decoder, sizes = load_decoder(model), []
    for frames in (2048, 4096):
        with Largest() as largest:
            output_and_gradient(lambda inputs: decoder(**inputs)[0], decoder_inputs(frames))
        sizes.append(largest.values)
    assert sizes[1] <= 2.05 * sizes[0]


@pytest.mark.parametrize("frames", [1, 37, 120])
@pytest.mark.parametrize("songs_a_batch", [1, 2])
def test_the_fast_decoder_equals_the_plain_one(xl_model, frames, songs_a_batch):
    inputs = decoder_inputs(frames, songs=songs_a_batch)
    results = output_and_gradient(lambda inputs: load_decoder(xl_model)(**inputs)[0], inputs)
    expected = output_and_gradient(lambda inputs: plain_decoder(xl_model)(**inputs)[0], inputs)
    assert max(map(distance, results, expected)) < 1e-5


def test_weights_that_the_caller_trains_get_their_gradient(model):
    gradients = []
    for decoder in (load_decoder(model), plain_decoder(model)):
        decoder.requires_grad_()(**decoder_inputs())[0].square().sum().backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in decoder.parameters()]))
    assert distance(*gradients) < 1e-5


@pytest.mark.parametrize("shift", [None, torch.linspace(-1, 1, 16).view(1, 1, 16)])
def test_the_fused_norm_equals_the_plain_one(shift):
    gain = torch.linspace(0.5, 2, 16).view(1, 1, 16)
    plain = Norm(16, 1e-6)
    assert_alike(lambda x: fast.fused_norm(x, gain, shift, 1e-6), lambda x: plain.normalise(x, gain, shift), (1, 5, 16))


@pytest.mark.parametrize("length", [1, 7, 8, 9, 16, 17, 50])
@pytest.mark.parametrize("reach", [8, None])
def test_attention_in_blocks_equals_the_plain_form(length, reach):
    assert_alike(fast.BlockedAttend(reach), Attend(reach), (2, length, 4, 16), (2, length, 2, 16), (2, length, 2, 16))


def test_the_gradient_of_the_stream_is_never_transposed(model):
    decoder = load_decoder(model)
    layouts = []

    def watch(layer, inputs, x):
        x.register_hook(lambda gradient: layouts.append(gradient.is_contiguous()))

    for layer in decoder.layers:
        layer.register_forward_hook(watch)
    output_and_gradient(lambda inputs: decoder(**inputs)[0], decoder_inputs(37))
    assert layouts == [True, True]


def test_the_sliding_flash_call_fits_its_operator_in_both_directions():
    q, k, v = (torch.empty(1, 301, heads, 128, device="meta").bfloat16().requires_grad_() for heads in (16, 8, 8))
    gradients = torch.autograd.grad(fast.FlashAttend(128)(q, k, v).sum(), (q, k, v))
    assert [gradient.shape for gradient in gradients] == [q.shape, k.shape, v.shape]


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


# The way back to plain


def classes_during(config, decoder):
    seen = []
    train(config, decoder, listeners=[lambda event: seen.append({type(module) for module in decoder.modules()})])
    return seen[0]


def test_without_fast_kernels_the_plain_decoder_trains_and_learns_the_same(configure, fit, model, tmp_path):
    decoder = load_decoder(model)
    before = [type(module) for module in decoder.modules()]
    during = classes_during(configure(fast_kernels=False), decoder)
    assert {Attend, Layer, Mlp, Norm} < during and not any(kind.__module__ == fast.__name__ for kind in during)
    assert [type(module) for module in decoder.modules()] == before
    assert 0 < distance(adapter_vector(tmp_path / "run"), adapter_vector(fit("fast").adapter_path)) < 1e-3


def test_the_flag_never_reaches_a_fast_kernel(cli, flags, monkeypatch):
    for kind in (fast.LeanNorm, fast.LeanSwiglu, fast.LeanGatedAdd, fast.BlockedAttend):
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


@pytest.mark.parametrize("make", [load_decoder, plain_decoder])
@pytest.mark.parametrize("rows", [[5], [16, 1, 7], [1, 1, 16]], ids=str)
def test_padded_conditions_give_the_unpadded_result(model, make, rows):
    decoder = make(model)
    conditions = [torch.randn(count, 64) for count in rows]
    padded = torch.cat([*conditions, 100 * torch.randn(16 * len(rows) - sum(rows), 64)])
    inputs = decoder_inputs(songs=len(rows))
    results = (
        output_and_gradient(lambda inputs: decoder(**inputs)[0], inputs | changes)
        for changes in (
            {"encoder_hidden_states": [padded], "live_rows": torch.tensor(rows)},
            {"encoder_hidden_states": conditions},
        )
    )
    assert max(map(distance, *results)) < 1e-5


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
    monkeypatch.setattr(acestep_lora.acestep_lora, "autocast", lambda model: contextlib.nullcontext())

    def count_operations(run):
        model = dataclasses.replace(run.model, decoder=run.model.decoder.to(meta), device=meta)
        for layer in run.adapter.layers.values():
            layer.mask = run.adapter.mask.to(meta)
        batch = to_batch(next(windows(run.data, 0, 0)).batches[0], model.null_condition, meta)
        scaler = make_scaler(meta, run.config)
        with OneDevice() as watched:
            assert training_pass(batch, model, scaler, flow_loss, run.config).is_meta
            assert preservation_pass(batch, model, scaler, run.adapter).is_meta
            assert validation_pass(batch, model).is_meta
        return watched.operations

    settings = {"batch_size": 2, "chunk_duration": 0.9, "cfg_ratio": 0.5, "quantize": "int8", "layers": "1"}
    assert inside(count_operations, gradient_checkpointing=True, loss_weighting="min_snr", **settings, **kind) > 1000

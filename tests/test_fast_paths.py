"""Each lean or fast path against the plain one."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from acestep_lora import injection, lean_ops, load_decoder, train
from acestep_lora.base_model import empty_decoder, fill, find_model
from acestep_lora.injection import Adapter, choose_targets, dropout_mask
from acestep_lora.lean_ops import PackedLinear
from helpers import (
    adapter_vector,
    decoder_inputs,
    distance,
    metrics,
    output_of,
    same_adapter,
)


def assert_alike(fast, plain, *shapes):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    outputs = fast(*inputs), plain(*inputs)
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=1e-4)
    weights = torch.randn_like(outputs[0])
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, weights) for out in outputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shift", [None, torch.linspace(-1, 1, 16)])
def test_norm(shift):
    gain = torch.linspace(0.5, 2, 16)
    assert_alike(
        lambda x: lean_ops.rms_norm(x, gain, shift, 1e-6),
        lambda x: F.rms_norm(x, [16], gain, 1e-6) + (0 if shift is None else shift),
        (2, 5, 16),
    )


def test_swiglu():
    assert_alike(lean_ops.swiglu, lambda gate, up: F.silu(gate) * up, (2, 5, 8), (2, 5, 8))


def test_gated_add():
    gate = torch.linspace(-1, 1, 16).view(2, 1, 8)
    assert_alike(lambda x, y: lean_ops.gated_add(x, gate, y), lambda x, y: x + gate * y, (2, 5, 8), (2, 5, 8))


def test_constants_that_are_trained_get_their_gradient():
    assert_alike(lean_ops.gated_add, lambda x, gate, y: x + gate * y, (5, 8), (8,), (5, 8))
    assert_alike(
        lambda x, g: lean_ops.rms_norm(x, g, None, 1e-6), lambda x, g: F.rms_norm(x, [8], g, 1e-6), (5, 8), (8,)
    )


@pytest.mark.parametrize("sharpness", [1, 10])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_over_few_keys_is_as_exact_as_the_fused_kernel(monkeypatch, sharpness, masked):
    monkeypatch.setattr(lean_ops, "cpu_has_native_bf16", lambda: True)
    torch.manual_seed(0)
    inputs = [(size * torch.randn(2, 4, 200, 128)).bfloat16().requires_grad_() for size in (sharpness, 1, 1)]
    mask = torch.full((2, 1, 200, 200), -torch.inf).triu(9).bfloat16() if masked else None
    weights = torch.randn(2, 4, 200, 128).bfloat16()
    exact = F.scaled_dot_product_attention(*(one.double() for one in inputs), mask if mask is None else mask.double())
    outputs = lean_ops.attention(*inputs, mask), F.scaled_dot_product_attention(*inputs, mask), exact
    assert not torch.equal(outputs[0], outputs[1])
    results = [[out, *torch.autograd.grad(out, inputs, weights.to(out.dtype))] for out in outputs]
    for ours, fused, truth in zip(*results, strict=True):
        assert distance(ours, truth) < 2 * distance(fused, truth)


def test_kronecker_product():
    assert_alike(
        lambda x, w1, w2: lean_ops.KroneckerProduct.apply(x, w1, w2).flatten(1),
        lambda x, w1, w2: x.flatten(1) @ torch.kron(w1, w2).T,
        (7, 4, 5),
        (3, 4),
        (6, 5),
    )


def adapted(model, config):
    decoder = load_decoder(model)
    adapter = Adapter(decoder, choose_targets(decoder, config), config)
    with torch.no_grad():
        for factor in adapter.parameters.values():
            factor += 0.1 * torch.randn_like(factor)
    return decoder, adapter


@pytest.mark.official_versions
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_lora_equals_pefts_forward_and_backward(model, configure, dropout):
    from peft import LoraConfig, inject_adapter_in_model

    _, adapter = adapted(model, configure(dropout=dropout))
    ours, x = adapter.layers["layers.1.self_attn.k_proj"].train(), torch.randn(11, 64, requires_grad=True)
    holder = torch.nn.ModuleDict({"layer": ours.base})
    theirs = inject_adapter_in_model(LoraConfig(r=4, lora_alpha=12, target_modules=["layer"]), holder).layer
    theirs.lora_A["default"].weight, theirs.lora_B["default"].weight = ours.factors().values()
    keep = dropout_mask(x, dropout, ours.number)
    theirs.lora_dropout["default"].register_forward_hook(lambda layer, inputs, out: out * keep / (1 - dropout))
    outputs = ours(x), theirs(x)
    torch.testing.assert_close(*outputs)
    gradients = (torch.autograd.grad(out.sin().sum(), [x, *ours.factors().values()]) for out in outputs)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.official_versions
@pytest.mark.parametrize(
    "options", [{}, {"lokr_linear_dim": 64}, {"lokr_decompose_both": True}, {"lokr_weight_decompose": True}]
)
def test_lokr_equals_lycoris_forward_and_backward(model, configure, options):
    from lycoris.modules.lokr import LokrModule

    config = configure(adapter_type="lokr", **options)
    ours = adapted(model, config)[1].layers["layers.1.self_attn.k_proj"]
    x, flags = torch.randn(11, 64, requires_grad=True), {key[5:]: True for key in options if key != "lokr_linear_dim"}
    fast = ours(x)
    theirs = LokrModule("", ours.base, lora_dim=config.lokr_linear_dim, alpha=3, **flags)
    for part, factor in ours.factors().items():
        setattr(theirs, part, factor)
    theirs.apply_to()
    outputs = fast, ours.base(x)
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=1e-4)
    gradients = (torch.autograd.grad(out.sin().sum(), [x, *ours.factors().values()]) for out in outputs)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_dropout_masks_have_the_rate_and_are_independent():
    x = torch.empty(400, 500)
    masks = []
    for seed, module in ((1, 0), (1, 1), (2, 0)):
        torch.manual_seed(seed)
        masks.append(dropout_mask(x, 0.1, module).float())
    assert all(abs(mask.mean() - 0.9) < 0.003 for mask in masks)
    neighbours = masks[0].roll(1, 1)
    assert all(abs((masks[0] * other).mean() - 0.81) < 0.004 for other in (*masks[1:], neighbours))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", [{"dropout": 0.3}, {"adapter_type": "lokr", "lokr_weight_decompose": True}])
def test_checkpointed_equals_plain(fit, precision, kind):
    runs = [fit(str(on), gradient_checkpointing=on, precision=precision, **kind) for on in (False, True)]
    assert same_adapter(runs[0].adapter_path, runs[1].adapter_path)


def test_dropout_changes_what_is_learned(fit):
    assert not same_adapter(fit("on", dropout=0.3).adapter_path, fit("off", dropout=0).adapter_path)


def int8_decoder(model):
    source = find_model(str(model))
    decoder = empty_decoder(source)
    fill(decoder, source, "decoder.", torch.device("cpu"), torch.float32, int8=True)
    return decoder


def test_int8_is_close_and_a_quarter_of_the_size(model):
    decoder = int8_decoder(model)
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


@pytest.mark.parametrize("kind", ["lora", "lokr"])
def test_compile_serves_every_length_and_changes_no_key(configure, fit, monkeypatch, tmp_path, kind):
    torch._dynamo.reset()
    counts, stats = [], torch._dynamo.utils.counters["stats"]
    stats.clear()
    # The same tracing as the default backend's, without a C++ compiler.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    settings = {"adapter_type": kind, "dropout": 0, "epochs": 1, "gradient_accumulation": 1}
    compiled = train(
        configure(compile=True, **settings), listeners=[lambda event: counts.append(stats["unique_graphs"])]
    )
    assert set(counts) == {2}  # a sliding layer and a full one, both before the first step
    assert distance(adapter_vector(compiled.adapter_path), adapter_vector(fit("plain", **settings).adapter_path)) < 1e-3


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


def test_the_mask_does_not_depend_on_the_generators_state():
    torch.manual_seed(3)
    first = injection.dropout_mask(torch.empty(9, 7), 0.5, 2)
    torch.rand(5)
    assert torch.equal(first, injection.dropout_mask(torch.empty(9, 7), 0.5, 2))

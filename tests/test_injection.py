"""Putting adapters on a decoder."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from acestep_lora import load_decoder, train
from acestep_lora.decoder import Decoder
from acestep_lora.injection import choose_targets, injected
from acestep_lora.settings import Facts, resolve
from acestep_lora.speed.adapter_layers import KroneckerProduct, Lora, SharedDropout, lean_layers
from acestep_lora.speed.plan import parameter_count
from acestep_lora.tools.synthetic import REAL_2B, config_of
from helpers import assert_alike, decoder_inputs, distance, output_of, resolved, same_adapter

pytestmark = pytest.mark.official_versions


def test_the_targeting_flags(configure, model):
    config = configure(target_modules=["v_proj"], attention_type="cross", target_mlp=True, layers="1")
    assert choose_targets(load_decoder(model), config) == [
        f"layers.1.{name}" for name in ("cross_attn.v_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    ]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--target-modules", "q_prj"], 2, "k_proj, linear_1, linear_2, o_proj, q_proj"),
        (["--layers", "0-5"], 2, "within 0-1"),
    ],
)
def test_doubtful_targets_are_told(cli, flags, words, status, message):
    result = cli(*flags, *words)
    assert result.status == status and message in result.err


def test_kronecker_product():
    assert_alike(
        lambda x, w1, w2: KroneckerProduct.apply(x, w1, w2).flatten(1),
        lambda x, w1, w2: x.flatten(1) @ torch.kron(w1, w2).T,
        (7, 4, 5),
        (3, 4),
        (6, 5),
    )


def test_dropout_changes_what_is_learned(fit):
    assert not same_adapter(fit("on", dropout=0.3).adapter_path, fit("off", dropout=0).adapter_path)


CPU = torch.device("cpu")
KINDS = [
    {},
    {"adapter_type": "dora"},
    {"adapter_type": "lokr"},
    {"adapter_type": "lokr", "lokr_weight_decompose": True},
]


@contextlib.contextmanager
def fresh(decoder, config, dtype=torch.float32, tokens=20):
    """An adapter with the lean layers of speed/."""
    config = resolve(config, Facts())
    with injected(decoder, choose_targets(decoder, config), config) as adapter:
        adapter.dropout = SharedDropout(adapter, SimpleNamespace(device=CPU, dtype=dtype), config, tokens)
        with lean_layers(decoder, adapter, adapter.dropout):
            yield adapter


@contextlib.contextmanager
def one_trained_layer(model, config):
    with fresh(load_decoder(model), config) as adapter:
        for weight in adapter.weights.values():
            weight.data += 0.1 * torch.randn_like(weight)
        adapter.dropout.draw(1)
        yield adapter.layers["layers.1.self_attn.k_proj"].train()


def assert_same_pass(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    gradients = (torch.autograd.grad(out.sin().sum(), inputs) for out in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("target_mlp", "count"), [(False, 44_040_192), (None, 81_788_928)])
def test_the_size_of_the_official_adapter_and_of_our_default(target_mlp, count):
    with torch.device("meta"):
        decoder = Decoder(config_of(REAL_2B))
    config = resolved(target_mlp=target_mlp)
    shapes = [decoder.get_submodule(name).weight.shape for name in choose_targets(decoder, config)]
    assert sum(parameter_count(*shape, config) for shape in shapes) == count


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_fresh_adapter_equals_the_base_and_has_the_counted_parameters(configure, model, kind):
    decoder = load_decoder(model)
    config = configure(**kind)
    with fresh(decoder, config) as adapter:
        assert distance(decoder(**decoder_inputs())[0], output_of(model)) < 1e-6
    factors = [weight for name, weight in adapter.weights.items() if not name.endswith("dora_scale")]
    counts = [parameter_count(*layer.base_layer.weight.shape, config) for layer in adapter.layers.values()]
    assert sum(counts) == sum(weight.numel() for weight in factors)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_the_factors_start_in_fp32_whatever_the_decoders_dtype(configure, model, kind):
    starts = []
    for dtype in (torch.float32, torch.bfloat16):
        with fresh(load_decoder(model, dtype=dtype), configure(**kind), dtype) as adapter:
            starts.append(adapter.weights)
    torch.testing.assert_close(*starts, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["lora", "dora"])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_our_pass_equals_that_of_the_peft_layer_behind_it(model, configure, kind, dropout):
    with one_trained_layer(model, configure(adapter_type=kind, dropout=dropout)) as ours:
        x = torch.randn(11, 64, requires_grad=True)
        if dropout:
            peft_dropout = ours.peft_layer.lora_dropout["default"]
            peft_dropout.register_forward_hook(
                lambda layer, inputs, out: inputs[0] * ours.dropout_mask(x) / (1 - layer.p)
            )
        assert type(ours.peft_layer).__module__.startswith("peft.") and ours.peft_layer.base_layer is ours.base
        assert_same_pass(ours(x), ours.peft_layer(x), [x, *ours.factors().values()])


@pytest.mark.parametrize(
    "options", [{}, {"lokr_linear_dim": 64}, {"lokr_decompose_both": True}, {"lokr_weight_decompose": True}]
)
def test_our_pass_equals_that_of_lycoris(model, configure, options):
    from lycoris.modules.lokr import LokrModule

    config = configure(adapter_type="lokr", **options)
    with one_trained_layer(model, config) as ours:
        x = torch.randn(11, 64, requires_grad=True)
        fast = ours(x)
        switches = {key.removeprefix("lokr_"): True for key in options if key != "lokr_linear_dim"}
        theirs = LokrModule("", ours.base, lora_dim=config.lokr_linear_dim, alpha=3, **switches)
        for part, factor in ours.factors().items():
            setattr(theirs, part, factor)
        theirs.apply_to()
        assert_same_pass(fast, ours.base(x), [x, *ours.factors().values()])


def test_a_torchao_that_peft_refuses_is_never_asked_about(fit, monkeypatch):
    def too_old():
        raise ImportError("Found an incompatible version of torchao")

    monkeypatch.setattr("peft.tuners.lora.torchao.is_torchao_available", too_old)
    assert fit(max_steps=1).finished


def test_dropout_masks_have_the_rate_and_are_independent(configure, model):
    x = torch.empty(3000, 64)
    with fresh(load_decoder(model), configure(dropout=0.1), tokens=len(x)) as adapter:
        first, second, *_ = adapter.layers.values()
        adapter.dropout.draw(1)
        masks = [first.dropout_mask(x).clone(), second.dropout_mask(x).clone()]
        adapter.dropout.draw(2)
        masks.append(first.dropout_mask(x).clone())
        adapter.dropout.draw(1)
        assert torch.equal(first.dropout_mask(x), masks[0])
        assert first.dropout_mask(x.repeat(3, 1)).mean() == pytest.approx(0.9, abs=0.003)
    assert all(abs(mask.mean() - 0.9) < 0.003 for mask in masks)
    neighbours = masks[0].roll(1, 1)
    assert all(abs((masks[0] * other).mean() - 0.81) < 0.004 for other in (*masks[1:], neighbours))


def test_every_pass_of_a_run_has_a_dropout_mask_of_its_own(configure, monkeypatch):
    masks = []
    kept = Lora.dropout_mask

    def noted(layer, x):
        if layer.mask.storage_offset() == 0:  # the first layer
            masks.append(tuple(kept(layer, x).flatten()[:200].tolist()))
        return kept(layer, x)

    monkeypatch.setattr(Lora, "dropout_mask", noted)
    train(configure(gradient_accumulation=5, noise_draws=2, gradient_checkpointing=False))
    assert len(set(masks)) == len(masks) == 20

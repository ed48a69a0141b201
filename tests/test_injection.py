"""Putting adapters on a decoder."""

import pytest
import torch

from acestep_lora import TrainConfig, load_decoder
from acestep_lora.decoder import Decoder
from acestep_lora.injection import Adapter, choose_targets
from acestep_lora.tools.synthetic import REAL_2B, config_of
from helpers import decoder_inputs, distance, output_of

pytestmark = pytest.mark.official_versions


def test_the_default_adapter_has_the_official_parameter_count():
    with torch.device("meta"):
        decoder = Decoder(config_of(REAL_2B))
    config = TrainConfig(tensor_dir="unused")
    assert (
        sum(one.numel() for one in Adapter(decoder, choose_targets(decoder, config), config).parameters.values())
        == 44_040_192
    )


@pytest.mark.parametrize(
    "kind", [{}, {"adapter_type": "lokr"}, {"adapter_type": "lokr", "lokr_weight_decompose": True}]
)
def test_a_fresh_adapter_equals_the_base(configure, model, kind):
    decoder, config = load_decoder(model), configure(**kind)
    with Adapter(decoder, choose_targets(decoder, config), config).attached():
        assert distance(decoder(**decoder_inputs())[0], output_of(model)) < 1e-6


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
        (["--target-modules", "v_proj"], 0, "diffusers silently applies nothing"),
    ],
)
def test_doubtful_targets_are_told(cli, flags, words, status, message):
    result = cli(*flags, *words)
    assert result.status == status and message in result.err

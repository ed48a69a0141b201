import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from acestep_lora import load_decoder
from acestep_lora.base_model import config_from_json
from acestep_lora.decoder import Decoder, attend, attend_nearby, positions_of
from acestep_lora.tools.synthetic import REAL_2B, REAL_XL, config_of
from helpers import (
    TINY,
    decoder_inputs,
    distance,
    reference_inputs,
)
from loaders import diffusers_model, diffusers_output


def output_and_gradient(forward, inputs):
    x = inputs["hidden_states"].clone().requires_grad_()
    output = forward(inputs | {"hidden_states": x})
    return output, torch.autograd.grad(output.square().sum() / 2, x)[0]


@pytest.mark.parametrize("name", ["acestep-v15-turbo", "acestep-v15-xl-base"])
def test_outputs_and_gradients_match_the_official_implementation(reference, name):
    decoder = load_decoder(reference / "checkpoints" / name)
    expected = load_file(reference / "expected" / f"{name}.safetensors")
    for case in range(3):
        output, gradient = output_and_gradient(lambda inputs: decoder(**inputs)[0], reference_inputs(expected, case))
        assert distance(output, expected[f"decoder.{case}.output"]) < 1e-4
        assert distance(gradient, expected[f"decoder.{case}.input_grad"]) < 1e-4


@pytest.mark.parametrize("which", ["model", "xl_model"])
@pytest.mark.parametrize("frames", [1, 37, 120])
def test_outputs_and_gradients_match_diffusers(request, which, frames):
    ours, inputs = load_decoder(request.getfixturevalue(which)), decoder_inputs(frames)
    theirs = diffusers_model(ours)
    results = output_and_gradient(lambda inputs: ours(**inputs)[0], inputs)
    expected = output_and_gradient(lambda inputs: diffusers_output(theirs, inputs), inputs)
    assert max(map(distance, results, expected)) < 1e-4


@pytest.mark.parametrize("size", ["2b", "xl"])
def test_the_real_configs_give_the_published_names_and_shapes(reference, size):
    lines = map(str.split, (reference / "real_sizes" / f"{size}.tensors.txt").read_text().splitlines())
    published = {name: shape for name, shape in lines if name.startswith("decoder.")}
    for config in (
        config_from_json(reference / "real_sizes" / f"{size}.config.json"),
        config_of(REAL_2B if size == "2b" else REAL_XL),
    ):
        with torch.device("meta"):
            weights = Decoder(config).named_parameters("decoder")
        assert {name: "x".join(map(str, weight.shape)) for name, weight in weights} == published


@pytest.mark.parametrize("frames", [[41, 41, 41], [41, 17, 2]])
def test_a_padded_song_equals_the_song_alone(model, frames):
    decoder, inputs, rows = load_decoder(model), decoder_inputs(41, 9, songs=3), [9, 1, 4]
    live_frames = torch.arange(41) < torch.tensor(frames)[:, None]
    live_rows = torch.arange(9) < torch.tensor(rows)[:, None]
    live_rows[2] = live_rows[2].roll(3)
    for key, live in (
        ("hidden_states", live_frames),
        ("context_latents", live_frames),
        ("encoder_hidden_states", live_rows),
    ):
        inputs[key][~live] = torch.nan
    together = decoder(**inputs | {"attention_mask": live_frames.float(), "encoder_attention_mask": live_rows})[0]
    for i in range(3):
        alone = {key: inputs[key][i][live_frames[i]][None] for key in ("hidden_states", "context_latents")}
        alone |= {key: inputs[key][[i]] for key in ("timestep", "timestep_r")}
        alone["encoder_hidden_states"] = inputs["encoder_hidden_states"][i][live_rows[i]][None]
        assert distance(together[i, : frames[i]], decoder(**alone)[0][0]) < 1e-5


@pytest.mark.parametrize("length", [1, 7, 8, 9, 16, 17, 50])
@pytest.mark.parametrize("sliding", [True, False])
def test_attention_equals_the_plain_masked_form(length, sliding):
    torch.manual_seed(length)
    q, k, v = (torch.randn(2, length, heads, 16, requires_grad=True) for heads in (4, 2, 2))
    band = positions_of(torch.zeros(2, length, 64), config_of(TINY)).band
    fast = attend_nearby(q, k, v, band, 8) if sliding else attend(q, k, v)
    near = (torch.arange(length)[:, None] - torch.arange(length)).abs() <= (8 if sliding else length)
    heads = [x.repeat_interleave(4 // x.shape[2], 2).transpose(1, 2) for x in (q, k, v)]
    plain = F.scaled_dot_product_attention(*heads, attn_mask=near).transpose(1, 2).flatten(2)
    torch.testing.assert_close(fast, plain)
    gradients = (torch.autograd.grad(out.sin().sum(), (q, k, v)) for out in (fast, plain))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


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


def test_the_time_is_rounded_in_the_compute_dtype(model):
    embedder, seen = load_decoder(model, dtype=torch.bfloat16).time_embed, []
    embedder.linear_1.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0][0, 0]))
    embedder(torch.tensor([21 / 22]).bfloat16())
    assert seen[0] == torch.tensor(952.0).cos().bfloat16()


def test_layer_types_come_from_the_config(model, tmp_path):
    config = json.loads((model / "config.json").read_text()) | {"layer_types": ["full_attention", "sliding_attention"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert [layer.self_attn.window for layer in Decoder(config_from_json(tmp_path / "config.json")).layers] == [None, 8]

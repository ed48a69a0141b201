import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from acestep_lora import load_decoder
from acestep_lora.decoder import Attend, Decoder, Source
from acestep_lora.tools.synthetic import REAL_2B, REAL_XL, config_of
from helpers import decoder_inputs, distance, metrics, output_and_gradient, plain_decoder, reference_inputs, write_audio
from loaders import diffusers_model, diffusers_output


@pytest.mark.parametrize("name", ["acestep-v15-turbo", "acestep-v15-xl-base"])
def test_outputs_and_gradients_match_the_official_implementation(reference, name):
    decoder = plain_decoder(reference / "checkpoints" / name)
    expected = load_file(reference / "expected" / f"{name}.safetensors")
    for case in range(3):
        output, gradient = output_and_gradient(lambda inputs: decoder(**inputs)[0], reference_inputs(expected, case))
        assert distance(output, expected[f"decoder.{case}.output"]) < 1e-4
        assert distance(gradient, expected[f"decoder.{case}.input_grad"]) < 1e-4


@pytest.mark.parametrize("which", ["model", "xl_model"])
@pytest.mark.parametrize("frames", [1, 37, 120])
def test_outputs_and_gradients_match_diffusers(request, which, frames):
    ours, inputs = plain_decoder(request.getfixturevalue(which)), decoder_inputs(frames)
    theirs = diffusers_model(ours)
    results = output_and_gradient(lambda inputs: ours(**inputs)[0], inputs)
    expected = output_and_gradient(lambda inputs: diffusers_output(theirs, inputs), inputs)
    assert max(map(distance, results, expected)) < 1e-4


@pytest.mark.parametrize("size", ["2b", "xl"])
def test_the_real_configs_give_the_published_names_and_shapes(reference, tmp_path, size):
    shutil.copy(reference / "real_sizes" / f"{size}.config.json", tmp_path / "config.json")
    lines = map(str.split, (reference / "real_sizes" / f"{size}.tensors.txt").read_text().splitlines())
    published = {name: shape for name, shape in lines if name.startswith("decoder.")}
    for config in (
        Source("real", tmp_path).config,
        config_of(REAL_2B if size == "2b" else REAL_XL),
    ):
        with torch.device("meta"):
            weights = Decoder(config).named_parameters("decoder")
        assert {name: "x".join(map(str, weight.shape)) for name, weight in weights} == published


@pytest.mark.parametrize("frames", [[41, 41, 41], [41, 17, 2]])
def test_a_padded_song_equals_the_song_alone(model, frames):
    decoder, inputs, rows = plain_decoder(model), decoder_inputs(41, 9, songs=3), [9, 1, 4]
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


def test_the_time_is_rounded_in_the_compute_dtype(model):
    embedder, seen = plain_decoder(model, dtype=torch.bfloat16).time_embed, []
    embedder.linear_1.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0][0, 0]))
    embedder(torch.tensor([21 / 22]).bfloat16())
    assert seen[0] == torch.tensor(952.0).cos().bfloat16()


def test_layer_types_come_from_the_config(model, tmp_path):
    config = json.loads((model / "config.json").read_text()) | {"layer_types": ["full_attention", "sliding_attention"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    layers = Decoder(Source("changed", tmp_path).config).layers
    assert [layer.self_attn.attend.attention_window for layer in layers] == [None, 8]


@pytest.fixture
def attention_inputs(monkeypatch):
    """The queries, keys and values of each call of torch's attention."""
    calls = []
    attend = F.scaled_dot_product_attention

    def noting(q, k, v, *others, **options):
        calls.append((q, k, v))
        return attend(q, k, v, *others, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    return calls


@pytest.mark.parametrize("attention_window", [2, None])
def test_the_plain_attention_passes_contiguous_inputs_as_mps_needs(attention_inputs, attention_window):
    Attend(attention_window)(torch.randn(3, 6, 4, 16), torch.randn(3, 6, 2, 16), torch.randn(3, 6, 2, 16))
    assert [one.is_contiguous() for one in attention_inputs[0]] == [True] * 3


def test_the_hints_model_passes_contiguous_inputs_too(prepared, audio_install, tmp_path, attention_inputs):
    write_audio(tmp_path / "audio/a.wav")
    assert prepared("--instrumental").status == 0
    with_few_queries = [call for call in attention_inputs if call[0].shape[2] <= 8]
    assert with_few_queries and all(one.is_contiguous() for call in with_few_queries for one in call)


def test_a_large_channel_in_the_stream_does_not_overflow_fp16(model, tmp_path):
    loud = with_a_large_channel(model, tmp_path / "loud")
    exact = plain_decoder(loud)
    largest = []
    exact.layers[0].register_forward_hook(lambda layer, inputs, x: largest.append(x.abs().max()))
    expected = exact(**decoder_inputs())[0]
    assert largest[0] > torch.finfo(torch.float16).max
    for load in (plain_decoder, load_decoder):
        assert distance(load(loud, dtype=torch.float16)(**decoder_inputs())[0], expected) < 0.01


@pytest.mark.parametrize("kind", [{"target_mlp": False}, {"target_mlp": True, "lr": 3e-4}], ids=str)
def test_training_in_fp16_follows_fp32_despite_a_large_channel(fit, model, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("acestep_lora.data.draw_timestep", lambda *arguments: 1.0)  # others are rounded, by design
    loud = with_a_large_channel(model, tmp_path / "loud")
    for precision in ("fp16", "fp32"):
        assert fit(precision, model=loud, precision=precision, dropout=0, **kind).steps == 6
    half, full = ([line["loss"] for line in metrics(tmp_path / name)] for name in ("fp16", "fp32"))
    assert half == pytest.approx(full, rel=0.01)


def with_a_large_channel(model, folder):
    """The first layer's MLP writes values beyond fp16's range into one channel of the stream."""
    weights = load_file(shutil.copytree(model, folder) / "model.safetensors")
    weights["decoder.layers.0.mlp.down_proj.weight"][3] *= 1000
    weights["decoder.layers.0.scale_shift_table"][0, 5, 3] = 500
    save_file(weights, folder / "loud.safetensors")
    (folder / "loud.safetensors").replace(folder / "model.safetensors")
    return folder

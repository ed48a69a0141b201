import copy
import json
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from acestep_lora import InputError, load_adapter, load_decoder, train
from acestep_lora.checkpoint import AdapterWeights, write_adapter
from acestep_lora.injection import LoadedFactors
from acestep_lora.tools.adapters.reading import read_adapter
from acestep_lora.tools.adapters.rebuilding import rebuildable
from helpers import decoder_inputs, distance, output_of, reference_inputs
from loaders import through_comfyui, through_diffusers, through_lycoris, through_peft, write_random_adapter

pytestmark = pytest.mark.official_versions
LOKR_SHAPES = [
    {},
    {"lokr_linear_dim": 3},  # some second factors split, and some stay whole
    {"lokr_linear_dim": 64},
    {"lokr_decompose_both": True},
    {"lokr_full_matrix": True},
    {"lokr_factor": 2, "lokr_unbalanced_factorization": True},
    {"lokr_factor": 4, "target_mlp": True, "layers": "1", "attention_type": "cross"},
    {"lokr_weight_decompose": True},
]


@pytest.mark.parametrize("loader", [load_adapter, through_peft, through_comfyui, through_diffusers])
@pytest.mark.parametrize("targets", [{}, {"target_mlp": True, "layers": "1", "attention_type": "self"}])
def test_every_loader_gives_the_trained_lora(trained, model, loader, targets):
    folder, expected = trained(**targets)
    assert distance(loader(load_decoder(model), folder)(**decoder_inputs())[0], expected) < 1e-5


@pytest.mark.parametrize("shape", LOKR_SHAPES, ids=str)
def test_every_loader_gives_the_trained_lokr(trained, model, shape):
    folder, expected = trained(adapter_type="lokr", **shape)
    is_dora = "lokr_weight_decompose" in shape
    for loader in [load_adapter, through_lycoris, *([] if is_dora else [through_comfyui])]:
        assert distance(loader(load_decoder(model), folder)(**decoder_inputs())[0], expected) < 1e-5


def test_the_lora_format(fit, tmp_path):
    folder = fit(target_mlp=False).adapter_path
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["peft_type"], config["r"], config["lora_alpha"]) == ("LORA", 4, 4) and "task_type" not in config
    assert set(load_file(folder / "adapter_model.safetensors")) == {
        f"base_model.model.layers.{layer}.{block}_attn.{part}_proj.lora_{half}.weight"
        for layer in (0, 1)
        for block in ("self", "cross")
        for part in "qkvo"
        for half in "AB"
    }
    assert read_adapter(folder).about["settings"]["alpha"] == 12
    assert tmp_path.parent.name.encode() not in (folder / "adapter_model.safetensors").read_bytes()


def test_the_lokr_format(fit):
    with safe_open(fit(adapter_type="lokr").adapter_path / "lokr_weights.safetensors", "pt") as file:
        metadata, keys = file.metadata(), set(file.keys())
    config = json.loads(metadata["lokr_config"])
    assert (metadata["algo"], metadata["format"]) == ("lokr", "lycoris")
    assert (config["linear_dim"], config["linear_alpha"], config["factor"]) == (2, 3, -1)
    assert not any(config[name] for name in ("bypass_mode", "use_scalar", "rs_lora", "use_tucker"))
    assert {f"lycoris_layers_0_self_attn_q_proj.{part}" for part in ("lokr_w1", "lokr_w2_a", "alpha")} < keys


@pytest.mark.parametrize("name", ["lora", "lokr", "lokr_dora"])
def test_official_adapters_before_and_after_converting(reference, cli, tmp_path, name):
    inputs = reference_inputs(load_file(reference / "expected/acestep-v15-turbo.safetensors"), 0)
    expected, original = (
        load_file(reference / "expected/official_adapters.safetensors")[name],
        reference / "official_adapters" / name,
    )
    assert cli("convert", original, tmp_path / "out").status == 0
    others = {"lora": [through_peft, through_comfyui], "lokr": [through_lycoris, through_comfyui]}.get(
        name, [through_lycoris]
    )
    for loader, folder in [
        (load_adapter, original),
        *((loader, tmp_path / "out") for loader in [load_adapter, *others]),
    ]:
        decoder = loader(load_decoder(reference / "checkpoints/acestep-v15-turbo"), folder)
        assert distance(decoder(**inputs)[0], expected) < 1e-4


def in_another_style(folder, style, path):
    """The same change, with alpha = 2·r wherever the style can say so."""
    stem, names, has_alpha = {
        "peft": ("base_model.model.{}", ("lora_A", "lora_B"), False),
        "ai-toolkit": ("diffusion_model.decoder.{}", ("lora_A", "lora_B"), False),
        "comfyui": ("lora_unet_decoder_{}", ("lora_down", "lora_up"), True),
    }[style]
    tensors = {}
    for module, factors in read_adapter(folder).modules.items():
        key = stem.format(module.replace(".", "_") if style == "comfyui" else module)
        tensors[f"{key}.{names[0]}.weight"] = factors["lora_A"]
        tensors[f"{key}.{names[1]}.weight"] = factors["lora_B"] / (1 if style == "ai-toolkit" else 2)
        tensors |= {f"{key}.alpha": torch.tensor(8.0)} if has_alpha else {}
    path.mkdir()
    save_file(tensors, path / ("adapter_model.safetensors" if style == "peft" else "style.safetensors"))
    if style == "peft":
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "task_type": "FEATURE_EXTRACTION"}
        (path / "adapter_config.json").write_text(json.dumps(config))
    return path


@pytest.mark.parametrize(
    ("style", "verdicts"),
    [
        ("peft", ["as trained", "0.5 times", "0.5 times"]),
        ("ai-toolkit", ["cannot load", "as trained", "not known"]),
        ("comfyui", ["cannot load", "as trained", "fails on its alpha"]),
    ],
)
def test_other_peoples_lora_loads_converts_and_is_judged(trained, cli, model, tmp_path, style, verdicts):
    folder, expected = trained()
    theirs = in_another_style(folder, style, tmp_path / "theirs")
    assert distance(output_of(model, theirs), expected) < 1e-5
    told = json.loads(cli("inspect", theirs, "--json").out)["loaders"]
    assert all(words in told[name] for words, name in zip(verdicts, ("official", "ComfyUI", "diffusers"), strict=True))
    assert cli("convert", theirs, tmp_path / "out").status == 0
    for loader in (through_peft, through_comfyui):
        assert distance(loader(load_decoder(model), tmp_path / "out")(**decoder_inputs())[0], expected) < 1e-5
    assert all(
        "as trained" in text for text in json.loads(cli("inspect", tmp_path / "out", "--json").out)["loaders"].values()
    )


@pytest.mark.parametrize("shape", [{}, {"lokr_factor": 2}, {"lokr_linear_dim": 3}], ids=str)
def test_a_lokr_without_metadata_converts_for_the_official_loader(trained, cli, model, tmp_path, shape):
    folder, expected = trained(adapter_type="lokr", **shape)
    save_file(load_file(folder / "lokr_weights.safetensors"), tmp_path / "bare.safetensors")
    assert cli("convert", tmp_path / "bare.safetensors", tmp_path / "out").status == 0
    for loader in (load_adapter, through_lycoris, through_comfyui):
        assert distance(loader(load_decoder(model), tmp_path / "out")(**decoder_inputs())[0], expected) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mystery.weight": torch.ones(2)}, "mystery.weight"),
        ({"base_model.model.layers.0.self_attn.q_proj.lora_B.weight": None}, "not a matching lora_A and lora_B"),
        ({"base_model.model.layers.0.self_attn.q_proj.lora_B.weight": torch.full((64, 4), torch.nan)}, "NaN"),
        ({f"lora_te_text.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}, "lora_te_text"),
    ],
)
def test_every_key_is_matched_or_it_is_an_error(fit, cli, model, tmp_path, change, message):
    tensors = load_file(fit(max_steps=1).adapter_path / "adapter_model.safetensors") | change
    save_file({key: one for key, one in tensors.items() if one is not None}, tmp_path / "odd.safetensors")
    decoder = load_decoder(model)
    with pytest.raises(InputError, match=message):
        load_adapter(decoder, tmp_path / "odd.safetensors")
    assert torch.equal(decoder(**decoder_inputs())[0], output_of(model))
    result = cli("convert", tmp_path / "odd.safetensors", tmp_path / "out")
    assert result.status == 2 and message in result.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["lora", "lokr"])
def test_a_2b_adapter_on_xl_says_so(fit, xl_model, kind):
    with pytest.raises(InputError, match="a 2B adapter does not fit XL"):
        output_of(xl_model, fit(adapter_type=kind, max_steps=1).adapter_path)


def test_a_renamed_peft_file_keeps_its_alpha_or_says_that_it_is_lost(trained, cli, model, tmp_path):
    folder, expected = trained()
    theirs = in_another_style(folder, "peft", tmp_path / "theirs")
    renamed = (theirs / "adapter_model.safetensors").rename(theirs / "style.safetensors")
    assert distance(output_of(model, renamed), expected) < 1e-5 and "0.5 times" in cli("inspect", renamed).out
    (theirs / "adapter_config.json").unlink()
    _, out, err = cli("inspect", renamed, "--json")
    assert "alpha is unknown" in err
    verdicts = json.loads(out)["loaders"]
    assert verdicts["official"].startswith("cannot load it without")
    assert verdicts["ComfyUI"].startswith("applies it at scale 1; the trained one was in")
    assert verdicts["diffusers"] == verdicts["ComfyUI"]
    assert cli("inspect", shutil.copy(folder / "adapter_model.safetensors", tmp_path / "ours.safetensors")).err == ""


@pytest.mark.parametrize(("dim", "alpha", "scale"), [(2, 3 * 2**0.5, 2**0.5), (64, torch.inf, 1)])
def test_rs_lora_keeps_its_trained_scale_and_an_unused_alpha_may_overflow(fit, cli, model, tmp_path, dim, alpha, scale):
    file = fit(adapter_type="lokr", lokr_linear_dim=dim).adapter_path / "lokr_weights.safetensors"
    tensors = {key: torch.tensor(alpha) if key.endswith("alpha") else one for key, one in load_file(file).items()}
    config = json.dumps({"linear_dim": dim, "linear_alpha": 3, "rs_lora": True})
    save_file(tensors, tmp_path / "theirs.safetensors", {"lokr_config": config})
    (tmp_path / "out").mkdir()
    assert cli("convert", tmp_path / "theirs.safetensors", tmp_path / "out").status == 0
    converted = through_lycoris(load_decoder(model), tmp_path / "out")
    assert distance(converted(**decoder_inputs())[0], output_of(model, file, scale)) < 1e-5


def test_a_decoder_with_a_loaded_adapter_is_not_trained(fit, configure, model):
    with pytest.raises(InputError, match="already has an adapter"):
        train(configure("second"), load_adapter(load_decoder(model), fit().adapter_path))


@pytest.mark.parametrize("loader", [through_peft, through_diffusers])
def test_a_saved_dora_is_applied_alike_by_peft_and_diffusers(model, tmp_path, loader):
    folder = write_random_adapter(tmp_path / "dora", "dora")
    adapter = read_adapter(folder)
    assert adapter.shape == {"adapter_type": "dora", "rank": 2, "alpha": 2}
    assert adapter.modules["layers.0.self_attn.q_proj"]["dora_scale"].shape == (64, 1)
    expected = loader(load_decoder(model), folder)(**decoder_inputs())[0]
    assert distance(output_of(model, folder), expected) < 1e-5 < distance(output_of(model), expected)


@pytest.mark.parametrize("kind", ["lora", "dora", "decomposed lokr"])
def test_loaded_factors_follow_the_decoder_and_stay_out_of_its_state(model, tmp_path, kind):
    folder = write_random_adapter(tmp_path / "adapter", kind)
    decoder = load_decoder(model)
    keys = list(decoder.state_dict())
    assert not any(isinstance(module, LoadedFactors) for module in decoder.modules())
    load_adapter(decoder, folder)
    assert any(isinstance(module, LoadedFactors) for module in decoder.modules()) and list(decoder.state_dict()) == keys

    # The model's weights are stored in bf16, so only rounded factors could change this result.
    there_and_back = copy.deepcopy(decoder)
    there_and_back.layers.bfloat16().float()
    assert torch.equal(there_and_back(**decoder_inputs())[0], decoder(**decoder_inputs())[0])

    layer = decoder.to("meta").layers[0].self_attn.q_proj
    assert {factor.device.type for factor in layer.buffers()} == {"meta"}
    assert layer(torch.empty(3, 64, device="meta")).shape == (3, 64)


def test_a_layers_weight_is_read_only_while_the_layer_runs(model, tmp_path):
    folder = write_random_adapter(tmp_path / "adapter", "dora")
    decoder = load_decoder(model)
    layer = decoder.layers[0].self_attn.q_proj
    waiting = layer.weight
    layer.weight = torch.nn.Parameter(waiting.to("meta"))
    decoder.layers[0].register_forward_pre_hook(lambda *_: setattr(layer, "weight", waiting))
    assert torch.equal(load_adapter(decoder, folder)(**decoder_inputs())[0], output_of(model, folder))


def test_reading_and_applying_leave_the_hosts_random_streams_alone(model, tmp_path):
    def streams():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    folder = write_random_adapter(tmp_path / "adapter", "decomposed lokr")
    decoder = load_decoder(model)
    before = streams()
    rebuildable(read_adapter(folder))
    load_adapter(decoder, folder)(**decoder_inputs())
    assert streams() == before


def test_only_missing_layers_are_blamed_on_the_models_size(model, tmp_path):
    for module, message in [("layers.30.self_attn.q_proj", "does not fit XL"), ("encoder.q_proj", "cannot be adapted")]:
        factors = {"lora_A": torch.ones(1, 64), "lora_B": torch.ones(64, 1)}
        write_adapter(tmp_path, AdapterWeights({"adapter_type": "lora", "rank": 1}, {module: factors}))
        with pytest.raises(InputError, match=message):
            output_of(model, tmp_path)

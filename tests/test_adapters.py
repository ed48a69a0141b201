import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from acestep_lora import InputError, TrainConfig, load_adapter, load_decoder, train
from acestep_lora.adapter_files import read_adapter
from acestep_lora.decoder import Decoder
from acestep_lora.injection import Adapter, choose_targets
from acestep_lora.tools.synthetic import REAL_2B, config_of
from helpers import decoder_inputs, distance, output_of, reference_inputs, snapshot
from loaders import through_comfyui, through_diffusers, through_lycoris, through_peft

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


@pytest.fixture
def trained(configure, model):
    """An adapter's folder, and the output that the decoder gave with it at the end of training."""

    def run(**changes):
        decoder, outputs = load_decoder(model), []

        def look(event):
            if event["event"] == "end":
                outputs.append(decoder.eval()(**decoder_inputs())[0].detach())

        folder = train(configure(**changes), decoder, listeners=[look]).adapter_path
        assert distance(outputs[0], output_of(model)) > 5e-3
        return folder, outputs[0]

    return run


@pytest.mark.parametrize("loader", [load_adapter, through_peft, through_comfyui, through_diffusers])
@pytest.mark.parametrize("targets", [{}, {"target_mlp": True, "layers": "1", "attention_type": "self"}])
def test_every_loader_gives_the_trained_lora(trained, model, loader, targets):
    folder, expected = trained(**targets)
    assert distance(loader(load_decoder(model), folder)(**decoder_inputs())[0], expected) < 1e-5


@pytest.mark.parametrize("shape", LOKR_SHAPES, ids=str)
def test_every_loader_gives_the_trained_lokr(trained, model, capsys, shape):
    folder, expected = trained(adapter_type="lokr", **shape)
    is_dora = "lokr_weight_decompose" in shape
    assert ("ComfyUI" in capsys.readouterr().err) == is_dora
    for loader in [load_adapter, through_lycoris, *([] if is_dora else [through_comfyui])]:
        assert distance(loader(load_decoder(model), folder)(**decoder_inputs())[0], expected) < 1e-5


def test_the_lora_format(fit, tmp_path):
    folder = fit().adapter_path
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


def test_convert_writes_over_no_adapter_and_warns_of_a_dot(fit, cli, tmp_path):
    folder = fit(max_steps=1).adapter_path
    assert cli("convert", folder, folder).status == 2
    assert "the dot in the name" in cli("convert", folder, tmp_path / "v1.0").err


@pytest.mark.parametrize(
    "kind", [{}, {"adapter_type": "lokr"}, {"adapter_type": "lokr", "lokr_weight_decompose": True}]
)
@pytest.mark.parametrize("strength", [1, 0.5])
def test_merged_equals_adapted_and_all_else_is_kept(fit, cli, xl_model, tmp_path, kind, strength):
    base = shutil.copytree(xl_model, tmp_path / "base")
    (base / "modeling.py").write_text("raise SystemExit")
    adapter, before, merged = fit(model=base, layers="0", **kind).adapter_path, snapshot(base), tmp_path / "merged"
    assert (
        cli("merge", "--model", base, "--adapter", adapter, "--output-dir", merged, "--strength", strength).status == 0
    )
    assert (
        distance(output_of(merged), output_of(base, adapter, strength))
        < 1e-5
        < distance(output_of(merged), output_of(base))
    )
    assert snapshot(base) == before and snapshot(merged).keys() == before.keys()
    assert torch.equal(output_of(base, adapter, 0), output_of(base))
    changed = {
        key
        for shard in base.glob("*.safetensors")
        for (key, old), new in zip(load_file(shard).items(), load_file(merged / shard.name).values(), strict=True)
        if not torch.equal(old, new)
    }
    assert changed == {f"decoder.{name}.weight" for name in read_adapter(adapter).modules}


def test_merge_keeps_bf16_and_tells_what_rounding_costs(fit, cli, model, tmp_path):
    words = ["merge", "--adapter", fit().adapter_path, "--output-dir"]
    assert cli(*words, tmp_path / "full").err == ""
    assert distance(output_of(tmp_path / "full"), output_of(model, tmp_path / "run")) < 0.01
    assert {one.dtype for one in load_file(tmp_path / "full/model.safetensors").values()} == {torch.bfloat16}
    assert "rounding" in cli(*words, tmp_path / "faint", "--strength", 0.01).err
    assert cli(*words, tmp_path / "full").status == cli(*words, model / "inside").status == 2


def test_a_renamed_peft_file_keeps_its_alpha_or_says_that_it_is_lost(trained, cli, model, tmp_path):
    folder, expected = trained()
    theirs = in_another_style(folder, "peft", tmp_path / "theirs")
    renamed = (theirs / "adapter_model.safetensors").rename(theirs / "style.safetensors")
    assert distance(output_of(model, renamed), expected) < 1e-5 and "0.5 times" in cli("inspect", renamed).out
    (theirs / "adapter_config.json").unlink()
    _, out, err = cli("inspect", renamed)
    assert "alpha is unknown" in err and "as trained" not in out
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
    with pytest.raises(InputError, match="through load_adapter"):
        train(configure("second"), load_adapter(load_decoder(model), fit().adapter_path))

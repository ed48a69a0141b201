"""Files that the real PEFT, LyCORIS and diffusers wrote, against those libraries' own forward passes."""

import json
import random
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

from acestep_lora import InputError, load_adapter, load_decoder
from acestep_lora.tools.adapters.facts import module_change
from acestep_lora.tools.adapters.reading import read_adapter
from helpers import decoder_inputs, distance, output_of
from loaders import diffusers_model, diffusers_output, through_comfyui, through_lycoris, through_peft

pytestmark = pytest.mark.official_versions
PEFT_FILE = "adapter_model.safetensors"
TARGETS = [["q_proj", "v_proj"], ["k_proj", "down_proj", "linear_1"], ["o_proj", "q_proj", "proj_in.1"]]
PATTERNS = ["q_proj", r"layers\.1\..*", "decoder.layers.0.self_attn.q_proj", r"^layers\.0\..*", "_proj"]


class Whole(torch.nn.Module):
    """Like the official model, whose adapters' names start with `decoder.`."""

    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, **inputs):
        return self.decoder(**inputs)


@torch.no_grad()
def as_if_trained(parameters):
    for parameter in parameters:
        if parameter.requires_grad:
            parameter.add_(0.05 * torch.randn_like(parameter))


def saved_by_peft(base, config, folder, **saving):
    """The output of PEFT's own forward pass."""
    from peft import get_peft_model

    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(base, config).eval()
        as_if_trained(adapted.parameters())
        adapted.save_pretrained(folder, save_embedding_layers=False, **saving)
    return adapted(**decoder_inputs())[0]


def saved_by_lycoris(decoder, options, file, with_config=False):
    """The output of LyCORIS's own forward pass."""
    from lycoris import create_lycoris

    network = create_lycoris(decoder, 1.0, **options)
    network.apply_to()
    as_if_trained(network.parameters())
    network.eval()
    config = {name.replace("dora_wd", "weight_decompose"): value for name, value in options.items()}
    network.save_weights(str(file), torch.float32, {"lokr_config": json.dumps(config)} if with_config else {})
    return decoder(**decoder_inputs())[0]


def random_patterns(draw, values):
    """Sorted, because the first match wins and PEFT 0.18 sorts them when it saves."""
    return {pattern: draw.choice(values) for pattern in sorted(draw.sample(PATTERNS, draw.randrange(3)))}


def random_peft_config(draw):
    from peft import LoKrConfig, LoraConfig

    shared = {
        "r": draw.choice([1, 2, 5]),
        "target_modules": draw.choice(TARGETS),
        "rank_pattern": random_patterns(draw, [1, 3]),
        "alpha_pattern": random_patterns(draw, [2, 9]),
    }
    if draw.random() < 0.4:
        options = {"decompose_both": draw.random() < 0.5, "use_effective_conv2d": draw.random() < 0.5}
        return LoKrConfig(**shared, **options, alpha=draw.choice([1, 8]), decompose_factor=draw.choice([-1, 2, 4, 10]))
    starts = [True, False, "gaussian"]
    options = {"use_rslora": draw.random() < 0.4, "use_dora": draw.random() < 0.4, "lora_dropout": 0.1}
    return LoraConfig(**shared, **options, lora_alpha=draw.choice([1, 6]), init_lora_weights=draw.choice(starts))


def random_lycoris_options(draw):
    options = {"algo": draw.choice(["lokr", "lokr", "lora"]), "factor": draw.choice([-1, 2, 4, 10])}
    options |= {"linear_dim": draw.choice([1, 2, 3, 64]), "linear_alpha": draw.choice([1, 5])}
    switches = ["decompose_both", "use_tucker", "use_scalar", "dora_wd", "full_matrix", "unbalanced_factorization"]
    return options | {name: draw.random() < 0.35 for name in switches}


def check_read_and_converted(cli, model, theirs, expected, folder):
    assert distance(output_of(model, theirs), expected) < 2e-5 < distance(output_of(model), expected)
    file = folder / "comfy.safetensors"
    assert cli("convert", theirs, file, "--for", "comfyui", "--model", model).status == 0
    for loader in (load_adapter, through_comfyui):
        assert distance(loader(load_decoder(model), file)(**decoder_inputs())[0], expected) < 2e-5
    result = cli("convert", theirs, folder / "out")
    if "proj_in.1" in read_adapter(theirs).modules and "use `merge`" in result.err and (theirs / PEFT_FILE).exists():
        return  # PEFT's LoKr on the convolution is no Kronecker product that LyCORIS builds
    assert result.status == 0, result.err
    their_loader = through_lycoris if read_adapter(theirs).is_lokr else through_peft
    assert distance(their_loader(load_decoder(model), folder / "out")(**decoder_inputs())[0], expected) < 2e-5


@pytest.mark.parametrize("seed", range(6))
def test_pefts_options(cli, model, tmp_path, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    base = Whole(load_decoder(model)) if draw.random() < 0.5 else load_decoder(model)
    as_safetensors = draw.random() < 0.7
    expected = saved_by_peft(base, random_peft_config(draw), tmp_path / "theirs", safe_serialization=as_safetensors)
    check_read_and_converted(cli, model, tmp_path / "theirs", expected, tmp_path)


@pytest.mark.parametrize("seed", [0, 2, 4, 5])
def test_lycoris_options_on_every_layer_and_the_convolution(cli, model, tmp_path, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    options = random_lycoris_options(draw)
    file = tmp_path / "theirs.safetensors"
    expected = saved_by_lycoris(load_decoder(model), options, file, options["algo"] == "lokr" and draw.random() < 0.5)
    assert "proj_in.1" in read_adapter(file).modules
    check_read_and_converted(cli, model, file, expected, tmp_path)


def test_an_alpha_pattern_that_starts_with_decoder(model, tmp_path):
    from peft import LoraConfig

    pattern = {"decoder.layers.0.self_attn.q_proj": 8}
    config = LoraConfig(r=2, lora_alpha=2, target_modules=["q_proj"], alpha_pattern=pattern)
    expected = saved_by_peft(Whole(load_decoder(model)), config, tmp_path)
    assert distance(output_of(model, tmp_path), expected) < 1e-5


@pytest.mark.parametrize("rank", [2, 8])
def test_peft_scales_a_lokr_whether_or_not_its_factors_are_whole(model, tmp_path, rank):
    from peft import LoKrConfig

    config = LoKrConfig(r=rank, alpha=4 * rank, target_modules=["q_proj", "proj_in.1"])
    expected = saved_by_peft(load_decoder(model), config, tmp_path)
    assert distance(output_of(model, tmp_path), expected) < 1e-5


def test_bypass_mode_skips_weight_decomposition(model, tmp_path):
    options = {"algo": "lokr", "linear_dim": 64, "dora_wd": True, "bypass_mode": True}
    expected = saved_by_lycoris(load_decoder(model), options, tmp_path / "theirs.safetensors", with_config=True)
    assert distance(output_of(model, tmp_path), expected) < 1e-5


def test_the_scale_of_bypass_mode_depends_on_the_version_and_that_is_said(capsys, tmp_path):
    shapes = {"lokr_w1": (8, 8), "lokr_w2_a": (8, 2), "lokr_w2_b": (2, 8)}
    tensors = {f"lycoris_layers_0_self_attn_q_proj.{part}": torch.ones(shape) for part, shape in shapes.items()}
    config = json.dumps({"linear_dim": 2, "linear_alpha": 4, "bypass_mode": True})
    save_file(tensors, tmp_path / "theirs.safetensors", {"lokr_config": config})
    change = module_change(read_adapter(tmp_path), "layers.0.self_attn.q_proj", torch.zeros(64, 64))
    assert (change == 4).all() and "if it came from 3.4, use a strength of 0.5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        ("LoraConfig", {"init_lora_weights": "pissa"}, "PiSSA"),
        ("LoraConfig", {"init_lora_weights": "pissa_niter_2"}, "PiSSA"),
        ("LoraConfig", {"init_lora_weights": "olora"}, "OLoRA"),
        ("LoraConfig", {"bias": "all"}, "trained biases"),
        ("LoraConfig", {"lora_bias": True}, "lora_bias"),
        ("LoraConfig", {"modules_to_save": ["condition_embedder"]}, "modules_to_save"),
        ("LoHaConfig", {}, "LOHA"),
        ("IA3Config", {"feedforward_modules": []}, "IA3"),
        ("AdaLoraConfig", {"total_step": 9}, "ADALORA"),
    ],
)
def test_pefts_other_kinds_are_refused_by_name(model, tmp_path, kind, options, name):
    import peft

    saved_by_peft(load_decoder(model), getattr(peft, kind)(target_modules=["q_proj"], **options), tmp_path)
    with pytest.raises(InputError, match=name):
        read_adapter(tmp_path)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"algo": "loha"}, "LoHa"),
        ({"algo": "dylora"}, "DyLoRA"),
        ({"algo": "lokr", "dora_wd": True, "wd_on_output": False}, "over the inputs"),
        ({"algo": "lora", "dora_wd": True, "wd_on_output": False}, "over the inputs"),
    ],
)
def test_lycoris_other_kinds_are_refused_by_name(model, tmp_path, options, name):
    saved_by_lycoris(load_decoder(model), options, tmp_path / "theirs.safetensors")
    with pytest.raises(InputError, match=name):
        read_adapter(tmp_path)


@pytest.fixture
def peft_dora(model, tmp_path):
    from peft import LoraConfig

    config = LoraConfig(r=2, lora_alpha=4, use_dora=True, target_modules=["k_proj"], alpha_pattern={r"1\..*": 9})
    return tmp_path / "theirs", saved_by_peft(load_decoder(model), config, tmp_path / "theirs")


@pytest.mark.parametrize(
    ("usual", "written"),
    [
        ("base_model.model.", "base_model.model.base_model.model."),
        ("base_model.model.", "_orig_mod.base_model.model."),
        ("base_model.model.", "base_model.model._orig_mod.decoder."),
        (".self_attn", "._orig_mod.self_attn"),
        (".lora_magnitude_vector", ".dora_scale"),
        (".lora_magnitude_vector", ".lora_magnitude_vector.default.weight"),
    ],
)
def test_wrapped_and_renamed_keys(peft_dora, model, usual, written):
    folder, expected = peft_dora
    tensors = load_file(folder / PEFT_FILE)
    save_file({key.replace(usual, written): tensor for key, tensor in tensors.items()}, folder / PEFT_FILE)
    assert distance(output_of(model, folder), expected) < 1e-5


def test_a_dora_without_its_magnitudes_is_refused(peft_dora):
    folder, _ = peft_dora
    tensors = load_file(folder / PEFT_FILE)
    save_file({key: tensor for key, tensor in tensors.items() if "magnitude" not in key}, folder / PEFT_FILE)
    with pytest.raises(InputError, match="use_dora"):
        read_adapter(folder)


@pytest.mark.parametrize("alpha", [None, "N/A", float("nan")])
def test_an_alpha_that_is_no_number_is_named(peft_dora, alpha):
    folder, _ = peft_dora
    (folder / "adapter_config.json").write_text(json.dumps({"lora_alpha": alpha}))
    with pytest.raises(InputError, match="for lora_alpha, which is not a number"):
        read_adapter(folder)


def test_a_pickle_is_read_but_runs_no_code(peft_dora, model):
    folder, expected = peft_dora
    tensors = load_file((folder / PEFT_FILE).rename(folder.parent / "renamed.bin"))
    torch.save(tensors, folder / "adapter_model.bin")
    for path in (folder, folder / "adapter_config.json"):
        assert distance(output_of(model, path), expected) < 1e-5
    torch.save(tensors | {"code": shutil.ignore_patterns}, folder / "adapter_model.bin")
    with pytest.raises(InputError, match="needs code"):
        read_adapter(folder)
    torch.save({"epoch": 3}, folder / "training_state.pt")
    with pytest.raises(InputError, match="other things than an adapter"):
        read_adapter(folder / "training_state.pt")


@pytest.mark.parametrize("by_pipeline", [False, True])
def test_diffusers_names_and_its_settings_in_the_metadata(model, tmp_path, by_pipeline):
    from peft import LoraConfig, get_peft_model_state_dict

    theirs = diffusers_model(load_decoder(model))
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "to_out.0", "proj_in_conv"])
    config.alpha_pattern = {r"^layers\.0\.self_attn\.to_q": 1}
    theirs.add_adapter(config)
    as_if_trained(theirs.parameters())
    if by_pipeline:
        from diffusers import AceStepPipeline

        weights = get_peft_model_state_dict(theirs)
        AceStepPipeline.save_lora_weights(tmp_path, weights, transformer_lora_adapter_metadata=config.to_dict())
    else:
        theirs.save_lora_adapter(tmp_path)
    assert distance(output_of(model, tmp_path), diffusers_output(theirs, decoder_inputs())) < 1e-5


def test_a_whole_model_is_called_that(model):
    with pytest.raises(InputError, match="is a whole model"):
        read_adapter(model)


def test_a_config_inside_the_file_gives_the_scale(peft_dora, model):
    folder, expected = peft_dora
    config = folder / "adapter_config.json"
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / PEFT_FILE).items()}
    file = folder.parent / "style.safetensors"
    save_file(tensors, file, {"ace_step_peft_config_json": config.read_text()})
    assert distance(output_of(model, file), expected) < 1e-5


def test_of_a_lora_on_the_whole_model_the_decoder_is_taken_and_the_rest_named(cli, tmp_path):
    modules = ["decoder.layers.0.self_attn.q_proj", "encoder.lyric_encoder.layers.0.self_attn.q_proj", "tokenizer.proj"]
    factors = {"lora_A": (2, 64), "lora_B": (64, 2)}
    tensors = {f"transformer.{one}.{part}.weight": torch.ones(factors[part]) for one in modules for part in factors}
    save_file(tensors, tmp_path / "theirs.safetensors")
    status, _, err = cli("convert", tmp_path / "theirs.safetensors", tmp_path / "out")
    assert status == 0 and "encoder.lyric_encoder, tokenizer" in err
    assert list(read_adapter(tmp_path / "out").modules) == ["layers.0.self_attn.q_proj"]

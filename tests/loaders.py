"""How other programs apply an adapter: the real libraries, called as those programs call them, and ComfyUI's rule."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from acestep_lora.checkpoint import AdapterWeights, write_adapter
from acestep_lora.settings import ADAPTER_SHAPE, OPTIONS


def write_random_adapter(folder, kind, rows=64, columns=64, about=None):
    """For tests that need no training. The kind is lora, dora, lokr or decomposed lokr; the sizes are q_proj's."""
    generator = torch.Generator().manual_seed(len(kind))
    is_decomposed = kind in ("dora", "decomposed lokr")
    if kind.endswith("lokr"):
        shape = {name: OPTIONS[name].default for name in ADAPTER_SHAPE["lokr"]}
        shape |= {"adapter_type": "lokr", "lokr_linear_dim": 2, "lokr_linear_alpha": 3.0}
        shape["lokr_weight_decompose"] = is_decomposed
        sizes = {"lokr_w1": (8, 8), "lokr_w2_a": (rows // 8, 2), "lokr_w2_b": (2, columns // 8)}
    else:
        shape = {"adapter_type": kind, "rank": 2, "alpha": 2.0}
        sizes = {"lora_A": (2, columns), "lora_B": (rows, 2)}
    modules = {}
    for name in ("layers.0.self_attn.q_proj", "layers.1.cross_attn.q_proj"):
        modules[name] = {part: torch.randn(size, generator=generator) / 4 for part, size in sizes.items()}
        if is_decomposed:
            modules[name]["dora_scale"] = 0.5 + torch.rand(rows, 1, generator=generator)
    write_adapter(folder, AdapterWeights(shape, modules, about or {}))
    return folder


def diffusers_model(decoder):
    diffusers, config = pytest.importorskip("diffusers"), decoder.config
    sizes = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    sizes += ["head_dim", "sliding_window", "encoder_hidden_size"]
    model = diffusers.AceStepTransformer1DModel(**{name: getattr(config, name) for name in sizes})
    renames = {"q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "o_proj": "to_out.0", "q_norm": "norm_q"}
    renames |= {"k_norm": "norm_k", "proj_in.1": "proj_in_conv", "proj_out.1": "proj_out_conv"}
    weights = decoder.state_dict()
    for ours, theirs in renames.items():
        weights = {name.replace(ours, theirs): weight for name, weight in weights.items()}
    model.load_state_dict(weights)
    return model.eval()


def diffusers_output(model, inputs):
    return model(**{key: value for key, value in inputs.items() if not key.endswith("mask")})[0]


def through_diffusers(decoder, folder):
    model = diffusers_model(decoder)
    from diffusers import AceStepPipeline

    weights = AceStepPipeline.lora_state_dict(str(folder), weight_name="adapter_model.safetensors")
    AceStepPipeline.load_lora_into_transformer(weights, model)
    return lambda **inputs: (diffusers_output(model, inputs),)


def through_peft(decoder, folder):
    from peft import PeftModel

    return PeftModel.from_pretrained(decoder, str(folder), torch_device="cpu").eval()


def through_lycoris(decoder, folder):
    """A network over every linear layer, built from the metadata alone and loaded leniently, like the official one."""
    from lycoris import create_lycoris

    file = folder / "lokr_weights.safetensors"
    with safe_open(file, "pt") as stored:
        config = json.loads(stored.metadata()["lokr_config"])
    config.pop("target_modules")
    config["dora_wd"] = config.pop("weight_decompose")
    network = create_lycoris(decoder, 1.0, algo="lokr", **config)
    network.apply_to()
    assert not network.load_state_dict(load_file(file), strict=False).unexpected_keys
    return decoder


@torch.no_grad()
def through_comfyui(decoder, path, strength=1.0):
    """The safetensors file alone, with each scale from the alpha tensor beside the factors."""
    (file,) = [path] if path.is_file() else path.glob("*.safetensors")
    left = load_file(file)
    for name, layer in decoder.named_modules():
        if (stem := f"base_model.model.{name}") + ".lora_A.weight" in left:
            down, up = left.pop(f"{stem}.lora_A.weight"), left.pop(f"{stem}.lora_B.weight")
            change = left.pop(f"{stem}.alpha", len(down)) / len(down) * up.flatten(1) @ down.flatten(1)
        elif (stem := f"lycoris_{name.replace('.', '_')}") + ".alpha" in left:
            alpha, scale, factors = left.pop(f"{stem}.alpha"), 1.0, []
            for key in (f"{stem}.lokr_w1", f"{stem}.lokr_w2"):
                if key not in left:
                    scale = alpha / len(left[f"{key}_b"])
                    left[key] = left.pop(f"{key}_a") @ left.pop(f"{key}_b")
                factors.append(left.pop(key))
            change = scale * torch.kron(*factors)
        else:
            continue
        adapted = layer.weight + change.view_as(layer.weight)
        if f"{stem}.dora_scale" in left:  # divided by the norms of the base's rows, not of the adapted ones
            norms = layer.weight.norm(dim=list(range(1, layer.weight.dim())), keepdim=True)
            adapted *= left.pop(f"{stem}.dora_scale") / norms
        layer.weight.lerp_(adapted, strength)
    assert not left
    return decoder

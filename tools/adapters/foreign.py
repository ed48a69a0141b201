"""What other programs call an adapter's tensors, the scale that each gives them, and the kinds that we refuse."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checkpoint import CONVOLUTION, LORA_CONFIG, PEFT_STEM, Factors, split_ranks
from ...data import load_pickle
from ...runtime import InputError, inline, listing, read_json, warn
from ...settings import ADAPTER_SHAPE, OPTIONS, parse_number, parse_setting
from ..tensor_file import TensorFile

KERNEL_SIZE = 2  # of the one convolution that an adapter can change
PEFT_PICKLE = "adapter_model.bin"
PEFT_DEFAULT = 8  # of both rank and alpha
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")

# Libraries, trainers and torch.compile each put their own word before the module's path, in any order.
WRAPPERS = "base_model|model|diffusion_model|transformer|decoder|lora_unet|lycoris|module|_forward_module|_orig_mod"
KEY = re.compile(
    rf"(?P<stem>(?:(?:{WRAPPERS})[._])*)(?P<module>.+?)\."
    r"(?P<part>lora_(?:A|B|down|up|mid|magnitude_vector)|lokr_w[12](?:_[ab])?|lokr_t2|alpha|dora_scale)"
    r"(?:\.default)?(?:\.weight)?"
)
PLANNER_KEY = re.compile(r"base_model\.model\.model\.layers\.")
# Some trainers adapt the whole model, and so also its parts that are not the decoder.
OTHER_PARTS = re.compile(r"(encoder[._]((lyric|timbre)_encoder|text_projector)|(de)?tokenizer)[._]")
OUR_PARTS = {"lora_down": "lora_A", "lora_up": "lora_B"}
DIFFUSERS_LAYERS = {
    r"to_([qkv])$": r"\1_proj",
    r"to_out[._]0$": "o_proj",
    r"^proj_in[._]conv$": CONVOLUTION,
}
LOKR_PARTS = re.compile(r"(lokr_w1|lokr_w1_a lokr_w1_b) (lokr_w2|lokr_w2_a lokr_w2_b)")

# PEFT's other ways to start a LoRA take something out of the base weights, or are not known to leave them alone.
PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
OTHER_STARTS = ("PiSSA", "OLoRA", "CorDA", "Astra", "LoftQ", "LoRA-GA")
KINDS_BY_SETTING = {
    "alora_invocation_tokens": "an activated LoRA (aLoRA)",
    "arrow_config": "an Arrow router",
    "kasa_config": "a KaSA adapter",
    "layer_replication": "a LoRA over replicated layers (layer_replication)",
    "lora_bias": "a LoRA with biases of its own (lora_bias)",
    "monteclora_config": "a MonteCLoRA adapter",
    "target_parameters": "a LoRA on bare parameters (target_parameters)",
    "trainable_token_indices": "an adapter with trained tokens (trainable_token_indices)",
    "use_bdlora": "a block-diagonal LoRA (BD-LoRA)",
    "use_qalora": "a QA-LoRA adapter",
    "velora_config": "a VeLoRA adapter",
}
KINDS_BY_KEY = {
    r"\.scale_shift_table$": "a whole model",
    r"\.hada_": "a LoHa adapter",
    r"\.oft_": "an OFT or BOFT adapter",
    r"\.(on_input|ia3_l)$": "an IA3 adapter",
    r"\.[ab][12]\.weight$": "a GLoRA adapter",
    r"\.lambda_layer$": "a T-LoRA adapter",
    r"\.diff(_b)?$": "a full difference of weights (LyCORIS's `full`)",
    r"\.[wb]_norm$": "an adapter with trained norms (train_norm)",
    r"\.bias$": "an adapter with trained biases",
}
ONLY_THREE_KINDS = "only plain LoRA, DoRA and LoKr are read, so merge it with the program that made it"


class PickleFile:
    """A torch.save file, read as a TensorFile is. No code in it is run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, str] = {}
        try:
            self.tensors = load_pickle(path)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        if not isinstance(self.tensors, dict) or not all(isinstance(one, Tensor) for one in self.tensors.values()):
            raise InputError(f"{path} holds other things than an adapter's tensors; name the adapter's own file")

    def read(self, name: str) -> Tensor:
        return self.tensors[name].detach().clone(memory_format=torch.contiguous_format)  # they may share memory


AdapterFile = TensorFile | PickleFile


def open_adapter_file(path: Path) -> AdapterFile:
    if path.suffix.lower() in PICKLE_SUFFIXES:
        # A safetensors file has a length in 8 bytes and then JSON, whatever it has been renamed to.
        with path.open("rb") as file:
            if not file.read(10).endswith(b'{"'):
                return PickleFile(path)
    return TensorFile(path)


class Key(NamedTuple):
    stem: str
    module: str  # as the decoder names it
    part: str
    written_module: str  # with the stem, as the file names it


def parse_key(key: str) -> Key | None:
    match = KEY.fullmatch(key)
    if not match:
        return None
    module = match["module"].replace("._orig_mod.", ".")
    # LyCORIS and ComfyUI write the path with underscores.
    module = re.sub(r"^layers_(\d+)_(self_attn|cross_attn|mlp)_", r"layers.\1.\2.", module)
    module = re.sub(r"^(time_embed_r|time_embed(?!_r)|proj_in)_", r"\1.", module)
    for theirs, ours in DIFFUSERS_LAYERS.items():
        module = re.sub(theirs, ours, module)
    part = OUR_PARTS.get(match["part"], match["part"])
    return Key(match["stem"], module, part, key[: match.end("module")])


def peft_config_of(file: AdapterFile, is_ours: bool) -> dict[str, Any]:
    """The settings with which PEFT wrote the file; empty if there are none."""
    if "lora_adapter_metadata" in file.metadata:  # diffusers keeps them inside
        config = json.loads(file.metadata["lora_adapter_metadata"])
        return {name.removeprefix("transformer."): value for name, value in config.items()}
    if "ace_step_peft_config_json" in file.metadata:  # so does ACE-Step Premium
        return dict(json.loads(file.metadata["ace_step_peft_config_json"]))
    # People rename the weights for ComfyUI, so the config also belongs to a folder's only such file.
    is_alone = list(file.path.parent.glob(f"[!.]*{file.path.suffix}")) == [file.path]
    belongs = file.path.stem == "adapter_model" or (is_alone and not is_ours)
    beside = file.path.with_name(LORA_CONFIG)
    return read_json(beside) if belongs and beside.exists() else {}


def lokr_config_of(file: AdapterFile) -> dict[str, Any]:
    """What the official trainer adds to a LoKr, with the shape checked and filled in; empty if the file has none."""
    config = json.loads(file.metadata.get("lokr_config", "{}"))
    if not config:
        return {}
    config["weight_decompose"] = False  # the tensors decide that
    for name in ADAPTER_SHAPE["lokr"]:
        setting = name.removeprefix("lokr_")
        try:
            config[setting] = parse_setting(name, config.get(setting, OPTIONS[name].default))
        except InputError as error:
            raise ValueError(f"the {setting} in its lokr_config cannot be {config[setting]!r}") from error
    return config


def peft_type(config: dict[str, Any]) -> str:
    return str(config.get("peft_type") or "LORA").strip().upper()


def refuse_other_peft_kinds(path: Path, config: dict[str, Any]) -> None:
    kind = peft_type(config)
    if kind not in ("LORA", "LOKR"):
        raise InputError(f"{path} is an adapter of PEFT's type {kind!r}; {ONLY_THREE_KINDS}")
    start = str(config.get("init_lora_weights")).lower().partition("_niter_")[0]
    if start not in PLAIN_STARTS:
        method = next((name for name in OTHER_STARTS if name.lower() == start.replace("_", "-")), inline(start))
        raise InputError(
            f"{path} was started with {method}, so it fits only the base weights as that method changed them; "
            "have PEFT save it as a plain LoRA (path_initial_model_for_weight_conversion), or merge it there"
        )
    for setting, name in KINDS_BY_SETTING.items():
        if config.get(setting):
            raise InputError(f"{path} is {name}; {ONLY_THREE_KINDS}")


@dataclass
class StoredModule:
    """The module's change is `scale` times the product of its factors."""

    written_name: str
    factors: Factors = field(default_factory=dict)
    scale: float = 1.0
    alpha: float | None = None  # from a tensor beside the factors


def read_modules(file: AdapterFile, is_ours: bool, lokr_config: dict[str, Any]) -> dict[str, StoredModule]:
    """Each module under the decoder's name for it, with the scale that the library which wrote it applies."""
    config = peft_config_of(file, is_ours)
    refuse_other_peft_kinds(file.path, config)
    modules = group_by_module(file, config)
    # The planner's layers are named as the decoder's are, but it has no cross-attention.
    is_language_model = config.get("task_type") == "CAUSAL_LM" or any(map(PLANNER_KEY.match, file.tensors))
    if is_language_model and not any("cross_attn" in name for name in modules):
        raise InputError(f"{file.path} is for the planner, a language model, and not for the decoder; use another")
    lora_count = sum("lora_A" in stored.factors for stored in modules.values())
    has_alphas = any(stored.alpha is not None for stored in modules.values())
    if lora_count == len(modules):
        for name, stored in modules.items():
            scale_lora(name, stored, config)
    elif lora_count:
        raise InputError(f"{file.path} mixes LoRA and LoKr modules; {ONLY_THREE_KINDS}")
    elif peft_type(config) == "LOKR" and not has_alphas:
        for stored in modules.values():
            scale_peft_lokr(stored, config)
    else:
        modules = {name: one for name, one in modules.items() if not is_untrained(name, one.factors, lokr_config)}
        if not modules:
            raise ValueError("none of its target modules is in it")
        scale_lycoris_lokr(file.path, modules, lokr_config)
    has_peft_names = any(PEFT_STEM in stored.written_name for stored in modules.values())
    if has_peft_names and not (config or lokr_config or has_alphas or is_ours):
        warn(f"{inline(file.path)} lacks its {LORA_CONFIG}, so its alpha is unknown; the scale is 1, as in ComfyUI")
    return modules


def group_by_module(file: AdapterFile, config: dict[str, Any]) -> dict[str, StoredModule]:
    """The names are checked before any tensor is read, since this may be a whole model."""
    keys: dict[tuple[str, str], str] = {}
    modules: dict[str, StoredModule] = {}
    unknown = []
    other_parts = set()
    for name in file.tensors:
        key = parse_key(name)
        if key and (other := OTHER_PARTS.match(key.module)):
            other_parts.add(other[0].strip("._"))
        elif key is None or (key.module, key.part) in keys:
            unknown.append(name)
        else:
            keys[key.module, key.part] = name
            modules.setdefault(key.module, StoredModule(key.written_module))
    if other_parts and not modules:
        raise InputError(f"{file.path} changes only the model's {listing(sorted(other_parts))}, not its decoder")
    if other_parts:
        warn(f"{inline(file.path)} also changes the model's {listing(sorted(other_parts))}; only its decoder is taken")
    if unknown or not modules:
        raise InputError(f"{file.path} {unknown_keys_text(unknown, config)}")
    for (module, part), name in keys.items():
        tensor = file.read(name).float()
        if part == "alpha":
            modules[module].alpha = float(tensor)
        elif part == "lora_magnitude_vector":
            modules[module].factors["dora_scale"] = tensor.flatten()
        else:
            modules[module].factors[part] = tensor
    for name, stored in modules.items():
        multiply_out_cores(stored.factors)
        check_parts(name, stored.factors)
    return modules


def unknown_keys_text(keys: list[str], config: dict[str, Any]) -> str:
    if keys and config.get("modules_to_save"):
        return f"replaces whole modules (modules_to_save: {listing(keys, 3)}); {ONLY_THREE_KINDS}"
    for pattern, kind in KINDS_BY_KEY.items():
        if telling := [key for key in keys if re.search(pattern, key)]:
            return f"is {kind} ({listing(telling, 3)}); {ONLY_THREE_KINDS}"
    return f"has keys that fit no LoRA, DoRA or LoKr ({listing(keys) or 'it is empty'}); use another"


def multiply_out_cores(factors: Factors) -> None:
    """A convolution's factor may be split once more, around a Tucker core. Multiplied out, it is a usual factor."""
    if "lora_mid" in factors:
        factors["lora_A"] = torch.einsum("rsk,si->rik", factors.pop("lora_mid"), factors["lora_A"].flatten(1))
    if "lokr_t2" in factors:
        core = factors.pop("lokr_t2").flatten(2)
        factors["lokr_w2_a"] = factors["lokr_w2_a"].T
        factors["lokr_w2_b"] = torch.einsum("rsk,si->rik", core, factors["lokr_w2_b"]).flatten(1)


def check_parts(name: str, factors: Factors) -> None:
    parts = sorted(factors.keys() - {"dora_scale"})
    if any(part.startswith("lokr") for part in parts):
        if not LOKR_PARTS.fullmatch(" ".join(parts)):
            raise ValueError(f"{inline(name)} has {listing(factors)}, not the two factors of a LoKr")
    elif parts != ["lora_A", "lora_B"] or factors["lora_B"].shape[1] != len(factors["lora_A"]):
        raise ValueError(f"{inline(name)} has {listing(factors)}, not a matching lora_A and lora_B")


def peft_setting(config: dict[str, Any], setting: str, pattern_setting: str, written_name: str) -> float:
    """A module's own rank or alpha. The patterns are regular expressions for the end of its name inside PEFT."""
    name = written_name.partition(PEFT_STEM)[2] or written_name.removeprefix("transformer.")
    # torch.compile may have added its word after PEFT matched the patterns.
    spellings = (name, name.replace("_orig_mod.", ""))
    value = config.get(setting, PEFT_DEFAULT)
    for pattern, own_value in (config.get(pattern_setting) or {}).items():
        if any(re.fullmatch(rf"(.*\.)?({pattern})", spelling) for spelling in spellings):
            value = own_value
            break
    try:
        return parse_number(value, float, setting)
    except InputError as error:
        raise ValueError(f"its config gives {value!r} for {setting}, which is not a number") from error


def peft_lora_scale(config: dict[str, Any], written_name: str, rank: int) -> float:
    alpha = peft_setting(config, "lora_alpha", "alpha_pattern", written_name)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def scale_lora(name: str, stored: StoredModule, config: dict[str, Any]) -> None:
    factors = stored.factors
    rank = len(factors["lora_A"])
    if name == CONVOLUTION and stored.written_name.startswith("lycoris_") and factors["lora_B"].dim() == 2:
        raise ValueError("it is a DyLoRA, whose rank and scale LyCORIS draws anew in each pass")
    if stored.alpha is not None:
        stored.scale = stored.alpha / rank
    elif config:
        stored.scale = peft_lora_scale(config, stored.written_name, rank)
    if config.get("use_dora") and "dora_scale" not in factors:
        raise ValueError(f"its config says use_dora, but {inline(name)} has no lora_magnitude_vector")


def scale_peft_lokr(stored: StoredModule, config: dict[str, Any]) -> None:
    """Unlike LyCORIS, PEFT also scales a LoKr whose factors are both whole."""
    alpha = peft_setting(config, "alpha", "alpha_pattern", stored.written_name)
    stored.scale = alpha / peft_setting(config, "r", "rank_pattern", stored.written_name)
    factors = stored.factors
    if "lokr_w2" in factors and factors["lokr_w2"].dim() == 3:
        # On a 1-D convolution PEFT pairs the wrong axes. Only the whole product says what it trained with.
        if "lokr_w1" not in factors:
            factors["lokr_w1"] = factors.pop("lokr_w1_a") @ factors.pop("lokr_w1_b")
        first = factors["lokr_w1"]
        second = factors["lokr_w2"]
        factors["lokr_w2"] = torch.kron(first, second).reshape(len(first) * len(second), -1, second.shape[2])
        factors["lokr_w1"] = first.new_ones(1, 1)


def scale_lycoris_lokr(path: Path, modules: dict[str, StoredModule], config: dict[str, Any]) -> None:
    """LyCORIS goes by the alpha tensors, and the official app by the lokr_config, where there is one."""
    is_disputed = False
    for stored in modules.values():
        if config.get("bypass_mode"):
            stored.factors.pop("dora_scale", None)  # LyCORIS neither trains nor applies it in that mode
        ranks = split_ranks(stored.factors)
        if not ranks:
            continue  # with both factors whole the alpha is unused, and at times too large for fp16
        if stored.alpha is not None:
            stored.scale = stored.alpha / ranks[-1]
        alpha_tensor_decides = config.get("rs_lora") and stored.alpha is not None
        if set(ranks) == {config.get("linear_dim")} and not alpha_tensor_decides:
            configured = config["linear_alpha"] / config["linear_dim"]
            if stored.alpha is not None and not math.isclose(stored.scale, configured, rel_tol=0.01):
                is_disputed = True
            stored.scale = configured
    if is_disputed:
        warn(f"{inline(path)}: its alpha tensors and lokr_config give different scales; following the official loader")
    scales = {stored.scale for stored in modules.values()} - {1.0}
    if config.get("bypass_mode") and scales:
        warn(
            f"{inline(path)} was trained in bypass mode, where LyCORIS 3.4 leaves out the scale of {max(scales):g} "
            f"and LyCORIS 4 applies it, as is done here; if it came from 3.4, use a strength of {1 / max(scales):g}"
        )


def is_untrained(name: str, factors: Factors, config: dict[str, Any]) -> bool:
    """The official LoKr trainer stores every module, with those outside its targets at zero."""
    targets = tuple(config.get("target_modules") or ())
    last_factor = factors["lokr_w2"] if "lokr_w2" in factors else factors["lokr_w2_b"]
    return bool(targets) and not name.endswith(targets) and not last_factor.any()

"""What the official app, ComfyUI and diffusers will each do with an adapter's file as it is."""

import json
import re

from ...checkpoint import ABOUT_KEY, LOKR_FILE, LORA_CONFIG, LORA_FILE, PEFT_STEM, AdapterWeights
from .foreign import PEFT_PICKLE, AdapterFile, parse_key, peft_config_of, peft_lora_scale
from .reading import COMFYUI_KEY
from .rebuilding import is_built_by

RIGHT = "applies it as trained"
DOES_NOTHING = "reports success and does nothing; run `convert`"
UNKNOWN_NAMES = "is not known to match these names; run `convert`"
COMFYUI_STEMS = {PEFT_STEM, "diffusion_model.decoder.", "lora_unet_decoder_", "lycoris_"}


class Verdicts:
    """The facts of one file, and a method for each loader that goes through what can go wrong there."""

    def __init__(self, file: AdapterFile, adapter: AdapterWeights) -> None:
        self.file = file
        self.adapter = adapter
        self.keys = {name: key for name in file.tensors if (key := parse_key(name))}
        self.stems = {key.stem for key in self.keys.values()}
        self.parts = {key.part for key in self.keys.values()}
        self.is_ours = ABOUT_KEY in file.metadata
        self.config = peft_config_of(file, self.is_ours)
        self.has_alphas = "alpha" in self.parts
        self.has_decoder_names = all(
            key.written_module.removeprefix(key.stem) in (key.module, key.module.replace(".", "_"))
            for key in self.keys.values()
        )
        has_peft_parts = not any(re.search(r"\.(lora_down|lora_up|dora_scale|default)\b", key) for key in file.tensors)
        self.has_peft_names = self.stems == {PEFT_STEM} and self.has_decoder_names and has_peft_parts

    def by_loader(self) -> dict[str, str]:
        official = self.official_lokr() if self.adapter.is_lokr else self.official_lora()
        if COMFYUI_KEY in self.file.metadata:
            official = "cannot use a file that was rescaled for ComfyUI; run `convert`"
        elif official == RIGHT:
            official += ", with its INT8 option off"
            if self.adapter.is_decomposed:
                official += "; keep its strength slider at 1"
        return {"official": official, "ComfyUI": self.comfyui(), "diffusers": self.diffusers()}

    def official_lora(self) -> str:
        path = self.file.path
        if not self.config or path.name not in (LORA_FILE, PEFT_PICKLE):
            return f"cannot load it without {LORA_FILE} and {LORA_CONFIG} in a folder; run `convert`"
        if not self.has_peft_names:
            return DOES_NOTHING
        if path.with_name(LOKR_FILE).exists():
            return f"loads the {LOKR_FILE} beside it instead; move one of them"
        if "." in path.parent.name:
            return "fails on the dot in the folder's name; rename the folder"
        return RIGHT

    def official_lokr(self) -> str:
        if self.stems == {PEFT_STEM}:
            return "is not known to load PEFT's LoKr; run `convert`"
        shape = self.adapter.shape
        fits = all(is_built_by(shape, name, factors) for name, factors in self.adapter.modules.items())
        if self.stems != {"lycoris_"} or not self.has_decoder_names or not fits:
            return DOES_NOTHING
        config = json.loads(self.file.metadata.get("lokr_config", "{}"))
        if not config:
            return "has to guess its settings, since it has no lokr_config; run `convert`"
        for setting in ("use_scalar", "bypass_mode", "rs_lora"):
            if config.get(setting):
                return f"may apply another change than was trained, because of {setting}; run `convert`"
        return RIGHT

    def comfyui(self) -> str:
        remedy = "run `convert ADAPTER NAME.safetensors --for comfyui`"
        if "lora_magnitude_vector" in self.parts:
            return f"leaves out DoRA's magnitudes; {remedy}"
        if "dora_scale" in self.parts and COMFYUI_KEY not in self.file.metadata:
            return f"normalises weight decomposition by a rule of its own, so it sounds different; {remedy}"
        if not self.stems <= COMFYUI_STEMS or not self.has_decoder_names:
            return UNKNOWN_NAMES
        if self.adapter.is_lokr and self.stems == {PEFT_STEM}:
            return "does not know the scale of PEFT's LoKr; run `convert`"
        return self.without_the_config()

    def diffusers(self) -> str:
        if self.adapter.is_lokr:
            return "cannot load LoKr"
        if self.has_alphas:
            return "fails on its alpha tensors; run `convert`"
        has_diffusers_names = self.stems == {"transformer."} and not self.has_decoder_names
        if has_diffusers_names and ("lora_adapter_metadata" in self.file.metadata or not self.config):
            return RIGHT
        if not self.has_peft_names:
            return UNKNOWN_NAMES
        if not any(name.endswith(("q_proj", "k_proj")) for name in self.adapter.modules):
            return "silently applies nothing, because it has no q_proj or k_proj"
        return self.without_the_config()

    def without_the_config(self) -> str:
        """For a loader that never reads PEFT's config, and so takes the scale from alpha tensors or as 1."""
        if self.has_alphas:
            return RIGHT
        if not self.config:
            if self.has_peft_names and not self.is_ours:
                return f"applies it at scale 1; the trained one was in its {LORA_CONFIG}"
            return RIGHT
        scales = set()
        for name, key in self.keys.items():
            if key.part == "lora_A":
                scales.add(peft_lora_scale(self.config, key.written_module, self.file.tensors[name].shape[0]))
        if scales <= {1.0}:
            return RIGHT
        if len(scales) > 1 or 0 in scales:
            return "silently applies it at a wrong strength; run `convert`"
        return f"silently applies it at {1 / scales.pop():.3g} times its trained strength; run `convert`"

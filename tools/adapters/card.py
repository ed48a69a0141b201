"""The README.md beside an exported or converted adapter, which the Hub reads as a model card."""

import hashlib
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import ModelCardData

from ...checkpoint import LOKR_FILE, LORA_FILE, AdapterWeights
from ...decoder import MAIN_REPOSITORY, VARIANTS
from ...runtime import InputError, read_text
from ..playing import API_ADVICE, official_app_advice
from .facts import base_size, recorded, recorded_settings, targets_of

CARD_FILE = "README.md"
KINDS = {"lora": "LoRA", "dora": "DoRA", "lokr": "LoKr"}
# The shape and the targets are taken from the weights, since --init-from overrides those settings.
SHOWN_SETTINGS = [
    "lr", "scheduler_type", "batch_size", "gradient_accumulation", "chunk_duration",
    "timestep_mode", "cfg_ratio", "hint_ratio", "ema_decay", "seed",
]  # fmt: skip


def plain(value: object) -> str:
    """On one line, and without characters that cannot be shown."""
    return "".join(letter for letter in " ".join(str(value).split()) if letter.isprintable())


def code(value: object) -> str:
    """Markdown and HTML mean nothing inside a code span. Its fence is longer than any run of backticks in it."""
    text = plain(value)
    if "`" not in text:
        return f"`{text}`"
    fence = "`" * (1 + max(map(len, re.findall("`+", text))))
    return f"{fence} {text} {fence}"


def base_name(adapter: AdapterWeights) -> str:
    return PureWindowsPath(recorded(adapter, "name")).name  # it splits at both kinds of slash


def base_repository(adapter: AdapterWeights) -> str | None:
    """None unless the base has the name of a published model, as a folder or as ComfyUI's file."""
    name = base_name(adapter).lower().replace("_", "-").removesuffix(".safetensors")
    variant = re.sub(r"^acestep-v1\.?5-", "", name)
    if variant not in VARIANTS:
        return None
    return MAIN_REPOSITORY if variant == "turbo" else f"ACE-Step/acestep-v15-{variant}"


def front_matter(adapter: AdapterWeights, trigger: str) -> str:
    repository = base_repository(adapter)
    data = ModelCardData(
        base_model=repository,
        base_model_relation="adapter" if repository else None,
        instance_prompt=trigger or None,
        library_name=None if adapter.is_lokr else "peft",
        pipeline_tag="text-to-audio",
        tags=["ace-step", "music", adapter.shape["adapter_type"]],
    )
    return f"---\n{data.to_yaml()}\n---"


def base_line(adapter: AdapterWeights) -> str:
    name = base_name(adapter)
    if not name:
        return f"not recorded. Its size is {base_size(adapter)}"
    repository = base_repository(adapter)
    return f"{code(name)}, from [{repository}](https://huggingface.co/{repository})" if repository else code(name)


def how_to_play(adapter: AdapterWeights, trigger: str, planning: str) -> list[str]:
    official = "put the files into a folder with a name of its own and no dot in it, and load that folder."
    official = " ".join([official, *official_app_advice(adapter.is_decomposed, base_name(adapter))])
    comfyui = f"put `{LOKR_FILE if adapter.is_lokr else LORA_FILE}` into `models/loras`, under any name."
    if adapter.is_decomposed:
        comfyui = (
            "it misreads this file. Put the single file from the run's `export/` into `models/loras`, "
            "or make one with `acestep-lora convert FOLDER NAME.safetensors --for comfyui`."
        )
    diffusers = f'`pipeline.load_lora_weights(FOLDER, weight_name="{LORA_FILE}")`.'
    if adapter.is_lokr:
        diffusers = "it cannot load a LoKr. `acestep-lora mix --adapter FOLDER --output-dir NEW` approximates one."
    elif not {"q_proj", "k_proj"} & set(targets_of(adapter)):
        diffusers = "it applies nothing from an adapter without `q_proj` or `k_proj`, such as this one."
    caption = f"Put {code(trigger)} in the caption." if trigger else "Describe the style in the caption."
    return [
        f"{caption} {API_ADVICE} {planning}",
        "",
        f"- **The official app:** {official}",
        f"- **ComfyUI:** {comfyui}",
        f"- **diffusers:** {diffusers}",
    ]


def shown_settings(adapter: AdapterWeights) -> dict[str, Any]:
    settings = recorded_settings(adapter)
    shown = adapter.shape | {"targets": " ".join(targets_of(adapter))}
    shown |= {"songs": adapter.about.get("songs"), "updates": adapter.about.get("step")}
    shown |= {name: settings.get(name) for name in SHOWN_SETTINGS}
    shown["strength, built in"] = adapter.about.get("strength")
    parts = adapter.about.get("mix")
    if isinstance(parts, list):
        shown["adapters mixed"] = len(parts)
    return {name: value for name, value in shown.items() if value is not None}


def seal(text: str) -> str:
    """The card's last line, by which one that nobody has edited is known."""
    return f"<!-- acestep-lora card 1: {hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def card_of(adapter: AdapterWeights, planning: str) -> str:
    trigger = plain(adapter.trigger_phrase)
    lines = [
        front_matter(adapter, trigger),
        "",
        f"# A {KINDS[adapter.shape['adapter_type']]} for ACE-Step 1.5",
        "",
        f"- **Base model:** {base_line(adapter)}",
        f"- **Trigger word:** {code(trigger) if trigger else 'none recorded'}",
        "",
        "## How to play it",
        "",
        *how_to_play(adapter, trigger, planning),
        "",
        "## Settings",
        "",
        "These say how it was made. The file has its scale built in, so none of them is needed to play it.",
        "",
        *(f"- {name}: {code(value)}" for name, value in shown_settings(adapter).items()),
    ]
    text = "\n".join(lines) + "\n\n"
    return text + seal(text)


def may_be_replaced(path: Path) -> bool:
    """Only a card that is still exactly as it was written here."""
    if not os.path.lexists(path):
        return True
    try:
        lines = read_text(path).splitlines(keepends=True)
    except InputError:
        return False
    return lines[-1:] == [seal("".join(lines[:-1]))]

"""What a user must know to play an adapter in the apps."""

from typing import Any

from ..runtime import inline

API_ADVICE = "The official API rewrites the caption unless use_cot_caption is off."
PLANNING_SWITCHES = 'That is "Think" in the official app, and generate_audio_codes in ComfyUI.'


def caption_advice(triggers: list[str]) -> list[str]:
    if not triggers:
        return ["Use a caption like those of your songs.", API_ADVICE]
    words = inline(", ".join(triggers))
    return [f'Put the trigger word{"s" if "," in words else ""} "{words}" in the caption.', API_ADVICE]


def planner_advice(hint_ratio: float) -> list[str]:
    """Return the sentences for an adapter that saw its songs' hints in this share of the passes."""
    if hint_ratio == 0:
        return ["Turn planning off.", PLANNING_SWITCHES]
    if hint_ratio == 1:
        return ["Leave planning on.", PLANNING_SWITCHES]
    return ["It learned with and without hints, so planning may be on or off.", PLANNING_SWITCHES]


def official_app_advice(is_decomposed: bool, base_name: str) -> list[str]:
    sentences = ["Turn the INT8 option off.", 'On a Mac, untick "MLX DiT", which ignores adapters.']
    if is_decomposed:
        sentences.append("Keep the strength at 1.")
    if "turbo" not in base_name.lower():
        sentences.append("On sft and base, builds before August 2026 give noise unless DCW is off.")
    return sentences


def loader_warnings(shape: dict[str, Any], modules: list[str]) -> list[str]:
    warnings = []
    if shape["adapter_type"] == "dora" or shape.get("lokr_weight_decompose"):
        warnings.append(
            "ComfyUI applies weight decomposition wrongly from this adapter's folder; "
            "for it, run `convert ADAPTER NAME.safetensors --for comfyui`"
        )
    if shape["adapter_type"] != "lokr" and not any(name.endswith(("q_proj", "k_proj")) for name in modules):
        warnings.append("diffusers silently applies nothing from a LoRA without q_proj or k_proj")
    return warnings

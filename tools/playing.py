"""What a user must know to play an adapter in the apps."""

from typing import Any

from ..checkpoint import AdapterWeights

API_ADVICE = "The official API rewrites the caption unless use_cot_caption is off."


def planner_advice(hint_ratio: float) -> str:
    """For an adapter that saw its songs' hints in this share of the passes."""
    switches = '"Think" in the official app, generate_audio_codes in ComfyUI'
    if hint_ratio == 0:
        return f"Turn planning off: {switches}."
    if hint_ratio == 1:
        return f"Leave planning on: {switches}."
    return f"It learned with and without hints, so planning may be on or off: {switches}."


def official_app_advice(adapter: AdapterWeights, base_name: str) -> str:
    sentences = ["Turn the INT8 option off.", 'On a Mac, untick "MLX DiT", which ignores adapters.']
    if adapter.is_decomposed:
        sentences.append("Keep the strength at 1.")
    if "turbo" not in base_name.lower():
        sentences.append("On sft and base, builds before August 2026 give noise unless DCW is off.")
    return " ".join(sentences)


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

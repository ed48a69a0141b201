"""What a user must know to play an adapter in the apps."""

from typing import Any


def planner_advice(hint_ratio: float) -> str:
    """For an adapter that saw its songs' hints in this share of the passes."""
    switches = '"Think" in the official app, generate_audio_codes in ComfyUI'
    if hint_ratio == 0:
        return f"Turn planning off: {switches}."
    if hint_ratio == 1:
        return f"Its last run used hints wherever it could, so leave planning on: {switches}."
    return f"It learned with and without hints, so planning may be on or off: {switches}."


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

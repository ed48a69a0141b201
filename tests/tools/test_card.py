"""The model card that `convert` writes."""

import pytest
from huggingface_hub import ModelCard

from helpers import edit_song
from loaders import write_random_adapter


@pytest.fixture
def card(cli, tmp_path):
    def convert(kind="lora", **about):
        assert cli("convert", write_random_adapter(tmp_path / "ours", kind, about=about), tmp_path / "out").status == 0
        return ModelCard.load(tmp_path / "out/README.md")

    return convert


def test_a_trained_adapters_card_has_its_facts_and_nothing_private(fit, cli, songs, tmp_path):
    metadata = {"caption": "zq_style, secret waltz", "lyrics": "secret words", "filename": "secret.mp3"}
    for song in songs.glob("*.pt"):
        edit_song(song, metadata=metadata | {"custom_tag": "zq_style"})
    fit("secret_run", max_steps=2)
    cli("convert", tmp_path / "secret_run", tmp_path / "secret_folder")
    card = ModelCard.load(tmp_path / "secret_folder/README.md")
    assert (card.data.base_model, card.data.base_model_relation) == ("ACE-Step/Ace-Step1.5", "adapter")
    assert (card.data.instance_prompt, card.data.pipeline_tag) == ("zq_style", "text-to-audio")
    for fact in ("`acestep-v15-turbo`", "Put `zq_style` in the caption", "rank: `4`", "lr: `0.01`", "updates: `2`"):
        assert fact in card.text
    assert all(app in card.text for app in ("official app", "ComfyUI", "diffusers"))
    assert not any(private in card.content for private in ("secret", "song_000", tmp_path.name))


@pytest.mark.parametrize(
    ("name", "repository"),
    [
        ("acestep-v15-xl-base", "ACE-Step/acestep-v15-xl-base"),
        ("acestep_v1.5_turbo.safetensors", "ACE-Step/Ace-Step1.5"),
        ("C:\\Users\\private\\tuned", None),
        (None, None),
    ],
)
def test_only_a_published_base_is_named_to_the_hub(card, name, repository):
    written = card(base_model={"name": name})
    assert written.data.base_model == repository and "private" not in written.content


@pytest.mark.parametrize(
    ("trigger", "shown"),
    [
        ("<img src=x> [a](b) *c*", "`<img src=x> [a](b) *c*`"),
        ("`a`` <b>", "``` `a`` <b> ```"),
        ("a\n---\nlicense: mit\n\n# b\x1b", "`a --- license: mit # b`"),
        ('no: "夜" 🎵', '`no: "夜" 🎵`'),
        ("true", "`true`"),
    ],
)
def test_a_trigger_stays_text(card, trigger, shown):
    written = card(trigger=trigger)
    assert f"- **Trigger word:** {shown}\n" in written.text
    assert written.data.instance_prompt in shown and written.data.license is None


@pytest.mark.parametrize(
    ("kind", "ratio", "phrases"),
    [
        ("lora", 0, ["Turn planning off", "use_cot_caption", "`adapter_model.safetensors` into"]),
        ("dora", 0.5, ["on or off", "--for comfyui", "Keep the strength at 1"]),
        ("lokr", 1, ["Leave planning on", "`lokr_weights.safetensors` into", "cannot load a LoKr"]),
    ],
)
def test_the_advice_fits_the_adapter(card, kind, ratio, phrases):
    text = card(kind, settings={"hint_ratio": ratio}).text
    assert all(phrase in text for phrase in phrases)


@pytest.mark.parametrize(("name", "is_said"), [("acestep-v15-sft", True), ("acestep-v15-xl-turbo", False)])
def test_dcw_is_mentioned_for_the_models_that_it_ruins(card, name, is_said):
    assert ("DCW" in card(base_model={"name": name}).text) == is_said


@pytest.mark.parametrize(
    ("edit", "is_kept"),
    [
        (lambda old: old, False),
        (lambda old: old.replace(b"\n", b"\r\n"), False),  # as Git checks it out on Windows
        (lambda old: old.replace(b"# A LoRA", b"# My band"), True),
        (lambda old: old + b"More.\n", True),
        (lambda old: "Caf\xe9".encode("cp1252"), True),
        (lambda old: b"", True),
    ],
)
def test_a_readme_is_replaced_only_if_nobody_edited_it(card, cli, tmp_path, edit, is_kept):
    card(trigger="earlier")
    edited = edit((tmp_path / "out/README.md").read_bytes())
    readme = tmp_path / "shared/README.md"
    readme.parent.mkdir()
    readme.write_bytes(edited)
    status, out, _ = cli("convert", write_random_adapter(tmp_path / "new", "lora"), readme.parent)
    assert status == 0 and (readme.parent / "adapter_model.safetensors").exists()
    assert (readme.read_bytes() == edited) == ("Kept the README.md" in out) == is_kept

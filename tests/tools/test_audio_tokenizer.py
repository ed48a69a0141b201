"""The audio tokenizer and detokenizer, and the condition that goes with their hints."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from acestep_lora.runtime import InputError
from acestep_lora.tools.encoders import hints
from acestep_lora.tools.encoders.conditioning import Conditioner
from acestep_lora.tools.encoders.hints import Hinter, HintModel, find_hint_weights
from acestep_lora.tools.models import find_model
from acestep_lora.tools.song_text import SongText
from acestep_lora.tools.synthetic import REAL_2B, REAL_XL, config_of, write_songs
from helpers import distance

pytestmark = pytest.mark.usefixtures("audio_install")

CPU = torch.device("cpu")


def conditioner_of(model, install=None):
    return Conditioner(find_model(str(model)), install and str(install), CPU)


def some_latents(frames):
    return torch.randn(frames, 64, generator=torch.Generator().manual_seed(0))


def assert_official(network, reference, name):
    expected = load_file(reference / "expected/hints.safetensors")
    latents = expected[f"{name}.latents"]
    assert torch.equal(network.codes(latents), expected[f"{name}.codes"])
    assert distance(network.hints(latents), expected[f"{name}.hints"]) < 1e-4


@pytest.mark.parametrize("name", ["acestep-v15-turbo", "acestep-v15-xl-base"])
def test_codes_and_hints_match_the_official_implementation(reference, name):
    assert_official(Hinter(conditioner_of(reference / "checkpoints" / name)).load(), reference, name)


@pytest.mark.parametrize("name", ["acestep-v15-turbo", "acestep-v15-xl-base"])
def test_a_comfyui_file_gives_the_official_hints_too(reference, name, tmp_path):
    folder = reference / "checkpoints" / name
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= {f"model.diffusion_model.{key}": one for key, one in load_file(shard).items()}
    save_file(tensors, tmp_path / "aio.safetensors")
    shutil.copy(folder / "silence_latent.pt", tmp_path)
    assert_official(Hinter(conditioner_of(tmp_path / "aio.safetensors", folder.parent)).load(), reference, name)


@pytest.mark.parametrize("name", ["acestep-v15-turbo", "acestep-v15-xl-base"])
def test_the_tokenizer_alone_gives_the_official_codes(reference, name):
    expected = load_file(reference / "expected/hints.safetensors")
    network = find_hint_weights(find_model(str(reference / "checkpoints" / name)), None, CPU).load_tokenizer()
    assert torch.equal(network.codes(expected[f"{name}.latents"]), expected[f"{name}.codes"])
    assert all(weight.is_meta for weight in network.detokenizer.parameters())


@pytest.mark.parametrize(("size", "fields"), [("2b", REAL_2B), ("xl", REAL_XL)])
def test_the_names_and_shapes_are_those_of_the_published_models(reference, size, fields):
    with torch.device("meta"):
        network = HintModel(config_of(fields), fields, torch.empty(0))
    ours = {f"{name} {'x'.join(map(str, weight.shape))}" for name, weight in network.named_parameters()}
    lines = (reference / f"real_sizes/{size}.tensors.txt").read_text().splitlines()
    assert ours == {line for line in lines if line.startswith(("tokenizer.", "detokenizer."))}


def test_a_long_song_goes_through_in_parts_with_the_same_result(model, monkeypatch):
    network = Hinter(conditioner_of(model)).load()
    latents = some_latents(103)
    at_once = network.hints(latents)
    sizes = []
    for part in network.children():
        part.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])))
    monkeypatch.setattr(hints, "CODES_A_PASS", 4)
    assert distance(network.hints(latents), at_once) < 1e-5
    assert max(sizes) == 4


def test_the_context_is_the_hints_and_then_ones(xl_model):
    network = Hinter(conditioner_of(xl_model)).load()
    latents = some_latents(7).bfloat16()
    assert torch.equal(network.context(latents), torch.cat([network.hints(latents), torch.ones(7, 64)], 1))


def test_latents_that_are_not_numbers_give_no_codes(model):
    with pytest.raises(InputError, match="NaN"):
        Hinter(conditioner_of(model)).load().codes(torch.full([5, 64], torch.nan))


def test_a_model_without_the_tokenizer_is_refused_only_when_hints_are_asked_for(model, install, tmp_path):
    folder = shutil.copytree(model, tmp_path / "stripped")
    tensors = load_file(model / "model.safetensors")
    save_file({key: one for key, one in tensors.items() if "tokenizer" not in key}, folder / "model.safetensors")
    conditioner = conditioner_of(folder, install)
    with pytest.raises(InputError, match=r"stripped lacks the audio tokenizer.*--model"):
        Hinter(conditioner)


@pytest.mark.parametrize("caption", ["calm", "x" * 400], ids=["short", "cut to fit"])
def test_the_hinted_prompt_has_the_second_instruction_and_all_its_metas(model, caption):
    conditioner = conditioner_of(model)
    qwen = conditioner.load_text_encoder()
    seen = []
    qwen.register_forward_pre_hook(lambda module, args, kwargs: seen.append(kwargs["input_ids"][0]), with_kwargs=True)
    conditioner.text_states(qwen, conditioner.fitted(SongText(caption), 9, "a"), 9, hinted=True)
    start = conditioner.tokens("# Instruction\nGenerate audio semantic tokens based on the given conditions:\n")[:-1]
    end = conditioner.tokens("- duration: 9 seconds\n<|endoftext|>\n")
    assert seen[0][: len(start)].tolist() == start
    assert seen[0][-len(end) :].tolist() == end


def test_synthetic_songs_gain_three_keys_with_hints_and_are_otherwise_the_same(tmp_path):
    plain = torch.load(write_songs(tmp_path / "plain", [9, 12], 64) / "song_0001.pt")
    hinted = torch.load(write_songs(tmp_path / "hinted", [9, 12], 64, hints=True) / "song_0001.pt")
    assert hinted.pop("hinted_context_latents").shape == (12, 128)
    assert len(hinted.pop("hinted_encoder_hidden_states")) == len(hinted.pop("hinted_encoder_attention_mask"))
    assert hinted.pop("metadata") == plain.pop("metadata")
    torch.testing.assert_close(hinted, plain, rtol=0, atol=0)

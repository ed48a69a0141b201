"""The VAE, the text encoder and the condition encoder."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from acestep_lora.decoder import load_model
from acestep_lora.tools.encoders import vae
from acestep_lora.tools.encoders.conditioning import Conditioner
from acestep_lora.tools.encoders.encoder import context_for
from acestep_lora.tools.encoders.parts import find_part
from acestep_lora.tools.models import find_model
from acestep_lora.tools.song_text import SongText
from acestep_lora.tools.sound.sampler import Sampling, generate
from helpers import distance

pytestmark = pytest.mark.usefixtures("audio_install")


CPU = torch.device("cpu")


@pytest.mark.parametrize(("name", "sampling"), [("turbo", Sampling(8, 1)), ("xl-base", Sampling(12, 7))])
def test_the_encoder_and_the_samplers_match_the_official_implementation(reference, name, sampling):
    source = find_model(name, str(reference / "checkpoints"))
    expected = load_file(reference / f"expected/acestep-v15-{name}.safetensors")
    conditioner = Conditioner(source, None, CPU)
    encoder, timbre = conditioner.load_encoder()
    condition = encoder(*(expected[f"encoder.{part}_hidden_states"][0] for part in ("text", "lyric")), timbre)
    assert distance(condition, expected["encoder.output"][0]) < 1e-4
    model = load_model(source, CPU, torch.float32)
    noise = expected["sampler.noise"][0].float()
    latents = generate(model, noise, context_for(conditioner.silence, len(noise)), condition, sampling)
    assert distance(latents, expected["sampler.output"][0]) < 1e-4


def test_the_text_path_equals_transformers_own_loading(reference):
    from transformers import AutoModel, AutoTokenizer

    folder, text = reference / "checkpoints/Qwen3-Embedding-0.6B", SongText("calm", "la é")
    conditioner = Conditioner(find_model("turbo", str(folder.parent)), None, CPU)
    states = conditioner.text_states(conditioner.load_text_encoder(), text, 9)
    qwen, tokenizer = AutoModel.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)
    caption, lyrics = (
        tokenizer(one, return_tensors="pt").input_ids for one in (text.caption_prompt(9), text.lyric_prompt())
    )
    assert distance(states["caption"], qwen(caption).last_hidden_state[0]) < 1e-5
    assert torch.equal(states["lyrics"], qwen.embed_tokens(lyrics)[0])


def test_windows_equal_the_whole_file(install, monkeypatch):
    from diffusers import AutoencoderOobleck

    monkeypatch.setattr(vae, "WINDOW_FRAMES", 20)
    whole, source = AutoencoderOobleck.from_pretrained(install / "vae"), find_part("vae", str(install), None)
    audio, lengths = torch.randn(2, 57 * 1920 + 700), []
    encoder = vae.load_half(source, "encoder", CPU)
    encoder.register_forward_pre_hook(lambda module, inputs: lengths.append(inputs[0].shape[-1]))
    latents = vae.encode(encoder, audio)
    with torch.no_grad():
        assert distance(latents, whole.encode(audio[None]).latent_dist.mean[0].T) < 1e-4
        assert (
            distance(
                vae.decode(vae.load_half(source, "decoder", CPU), latents), whole.decode(latents.T[None]).sample[0]
            )
            < 1e-4
        )
    assert len(latents) == 57 and max(lengths) == 52 * 1920


def test_a_comfyui_file_gives_its_folders_condition(install, tmp_path):
    from acestep_lora.tools.synthetic import write_model
    from helpers import TINY

    folder = write_model(tmp_path / "model", TINY | {"sliding_window": 128})
    tensors = {f"model.diffusion_model.{key}": one for key, one in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "aio.safetensors")
    conditioners = (
        Conditioner(find_model(str(path)), str(install), CPU) for path in (folder, folder / "aio.safetensors")
    )
    assert torch.equal(*(conditioner.condition(SongText("a"), 5) for conditioner in conditioners))


def test_a_long_caption_is_cut_so_that_the_metas_survive(model):
    conditioner = Conditioner(find_model(str(model)), None, CPU)
    text = conditioner.fitted(SongText("曲 long " * 200, bpm=90), 30, "a")
    assert 245 < len(conditioner.tokens(text.caption_prompt(30))) <= 256 and text.bpm == 90

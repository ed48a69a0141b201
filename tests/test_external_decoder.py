"""Training on a decoder that the caller has loaded."""

import copy

import pytest
import torch
from safetensors.torch import load_file

from acestep_lora import InputError, load_decoder, train
from helpers import FOREIGN, Foreign, decoder_inputs, metrics, same_adapter


@pytest.mark.parametrize("kind", ["lora", "lokr"])
def test_a_module_that_is_not_ours_trains_one_unpadded_song_a_call(configure, tmp_path, kind):
    with torch.inference_mode():
        decoder = Foreign()
        config = configure(adapter_type=kind, batch_size=2, chunk_duration=0.8, epochs=10, val_split=0.2, **FOREIGN)
        train(config, decoder)
    last = metrics(tmp_path / "run", "val_loss")[-1]
    assert last["val_loss"] < 0.97 * last["base_val_loss"]
    assert {call.shape[1] for call in decoder.calls} == {12, 13, 14}
    assert decoder.switches == [{"use_reentrant": False}, "off"]


def test_the_callers_decoder_comes_back_as_it_was_and_trains_alike_twice(configure, fit, model):
    decoder, null = load_decoder(model), load_file(model / "model.safetensors")["null_condition_emb"]
    decoder.norm_out.weight.requires_grad_()
    before, random_state = copy.deepcopy(decoder), torch.get_rng_state()
    first, second = (train(configure(name, cfg_ratio=0.3), decoder, null) for name in "ab")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert same_adapter(first.adapter_path, second.adapter_path)
    assert same_adapter(first.adapter_path, fit(cfg_ratio=0.3).adapter_path)
    with pytest.raises(ZeroDivisionError):
        train(configure("c"), decoder, loss=lambda *arguments: 1 / 0)
    assert str(decoder) == str(before) and not decoder.training
    assert [vars(one).keys() for one in decoder.modules()] == [vars(one).keys() for one in before.modules()]
    assert [one.requires_grad for one in decoder.parameters()] == [one.requires_grad for one in before.parameters()]
    assert torch.equal(decoder(**decoder_inputs())[0], before(**decoder_inputs())[0])


@pytest.mark.official_versions
def test_a_decoder_after_the_official_unload_must_be_loaded_again(configure, model):
    from peft import LoraConfig, get_peft_model

    decoder = get_peft_model(load_decoder(model), LoraConfig(target_modules=["q_proj"])).get_base_model()
    with pytest.raises(InputError, match="load the model again"):
        train(configure(), decoder)


def test_a_quantised_decoder_is_refused(configure):
    decoder = Foreign()
    decoder.q_proj.weight = torch.nn.Parameter(torch.ones(64, 192, dtype=torch.int8), requires_grad=False)
    with pytest.raises(InputError, match="quantised"):
        train(configure(**FOREIGN), decoder)

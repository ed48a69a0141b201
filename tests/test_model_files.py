"""Finding and loading a model on disk."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from acestep_lora import InputError, load_decoder
from acestep_lora.tools.models import find_model
from acestep_lora.tools.synthetic import write_model
from acestep_lora.tools.tensor_file import TensorFile
from helpers import TINY, decoder_inputs, output_of


def test_only_the_decoder_is_loaded_and_in_the_asked_dtype(xl_model):
    decoder = load_decoder(xl_model, dtype=torch.float16)
    stored = {key: value for shard in xl_model.glob("*.safetensors") for key, value in load_file(shard).items()}
    expected = {key.removeprefix("decoder."): one.half() for key, one in stored.items() if key.startswith("decoder.")}
    torch.testing.assert_close(dict(decoder.state_dict()), expected, rtol=0, atol=0)
    assert not any(weight.requires_grad for weight in decoder.parameters())


@pytest.mark.parametrize("name", ["xl-base", "xl_base", "XL-Base", "acestep-v15-xl-base"])
@pytest.mark.parametrize("told_by", ["flag", "ACESTEP_CHECKPOINTS_DIR", "ACESTEP_PROJECT_ROOT", "working directory"])
def test_a_variant_is_found_in_an_official_install(xl_model, tmp_path, monkeypatch, name, told_by):
    copy = shutil.copytree(xl_model, tmp_path / "checkpoints" / xl_model.name)
    if told_by == "working directory":
        monkeypatch.chdir(tmp_path)
    elif told_by != "flag":
        monkeypatch.setenv(told_by, str(tmp_path if told_by.endswith("ROOT") else copy.parent))
    assert find_model(name, str(copy.parent) if told_by == "flag" else None).path == copy


@pytest.mark.parametrize(("name", "prefix"), [("a_turbo", ""), ("all_in_one_base", "model.diffusion_model.")])
def test_a_comfyui_file_equals_its_folder(tmp_path, name, prefix):
    folder = write_model(tmp_path / "model", TINY | {"sliding_window": 128})
    tensors = {prefix + key: tensor for key, tensor in load_file(folder / "model.safetensors").items()}
    file = tmp_path / f"{name}.safetensors"
    save_file(tensors | {"vae.decoder.weight": torch.ones(2)}, file)
    assert torch.equal(output_of(file), output_of(folder))
    assert load_decoder(file).config.is_turbo == ("turbo" in name)


@pytest.mark.parametrize(
    ("value", "message"),
    [(None, "lacks decoder.norm_out.weight"), (torch.ones(3), "has the shape"), (torch.ones(64).char(), "unquantised")],
)
def test_a_missing_or_misshapen_tensor_is_an_error(model, tmp_path, value, message):
    copy = shutil.copytree(model, tmp_path / "model")
    tensors = load_file(model / "model.safetensors") | {"decoder.norm_out.weight": value}
    save_file({key: one for key, one in tensors.items() if one is not None}, copy / "model.safetensors")
    with pytest.raises(InputError, match=message):
        load_decoder(copy)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", b"\x10\0\0\0", "not a whole safetensors file"),
        ("config.json", b"{}", "not that of an ACE-Step 1.5 model"),
        ("config.json", json.dumps(TINY | {"num_hidden_layers": 1}).encode(), "more than the 1 layers"),
    ],
)
def test_a_damaged_model_is_named(model, tmp_path, file, content, message):
    copy = shutil.copytree(model, tmp_path / "model")
    (copy / file).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_decoder(copy)(**decoder_inputs())


def test_the_install_folder_is_no_model(model, tmp_path):
    shutil.copytree(model, tmp_path / model.name)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match="name a model inside it: acestep-v15-turbo"):
        load_decoder(tmp_path)
    with pytest.raises(InputError, match="nearest valid one is turbo"):
        load_decoder("trubo")


@pytest.mark.parametrize(
    ("file", "given", "message"),
    [
        ("checkpoints/acestep-v15-base/config.json", ".", "name a model inside it: checkpoints.acestep-v15-base"),
        ("model_index.json", ".", "diffusers' format; give a variant"),
        ("transformer/diffusion_pytorch_model.safetensors", "transformer", "diffusers' format"),
        ("turbo-Q8_0.gguf", "turbo-Q8_0.gguf", "GGUF file.*give a variant"),
    ],
)
def test_what_is_no_model_of_ours_is_called_what_it_is(tmp_path, file, given, message):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("{}")
    with pytest.raises(InputError, match=message):
        load_decoder(tmp_path / given)


def test_a_lack_of_memory_while_loading_is_called_that(fit, monkeypatch):
    def refuse(self, name):
        raise RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8388608 bytes.")

    monkeypatch.setattr(TensorFile, "read", refuse)
    with pytest.raises(InputError, match="out of memory while loading the model.*--quantize int8"):
        fit()

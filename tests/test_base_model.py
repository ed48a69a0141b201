import copy
import http.server
import json
import shutil
import threading
from hashlib import sha256

import pytest
import torch
from safetensors.torch import load_file, save_file

from acestep_lora import InputError, load_decoder, train
from acestep_lora.base_model import find_model, load_null_condition
from acestep_lora.files import TensorFile
from acestep_lora.tools.synthetic import write_model
from helpers import (
    FOREIGN,
    SCRIPT,
    TINY,
    Foreign,
    decoder_inputs,
    metrics,
    output_of,
    python,
    same_adapter,
    write_audio,
)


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
        ("config.json", b"{}", "not an ACE-Step 1.5 model's"),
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


@pytest.fixture
def hub(install, tmp_path):
    """A server on loopback that answers like the Hub, and notes the files that were downloaded."""
    repositories = {"ACE-Step/Ace-Step1.5": install, "ACE-Step/acestep-v15-xl-base": install / "acestep-v15-xl-base"}
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path[1:].partition("/resolve/")
            name = rest.partition("/")[2]
            file = repositories.get(repository, tmp_path / "nowhere") / name
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header(*(("ETag", sha256(content).hexdigest()) if content else ("X-Error-Code", "EntryNotFound")))
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET" and content:
                fetched.append(name)
                self.wfile.write(content)

        do_GET = do_HEAD

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        env |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"), "no_proxy": "127.0.0.1"}
        yield env, fetched
        server.shutdown()


def test_only_the_needed_files_are_downloaded_and_only_once(hub, songs, xl_model, tmp_path):
    env, fetched = hub
    index = json.loads((xl_model / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {shard for key, shard in index.items() if not key.startswith("encoder.")}
    load = "from acestep_lora import load_decoder as load; load('xl-base'); load('turbo'); load('xl-base')"
    result = python("-c", load, cwd=tmp_path, env=env | {"PYTHONPATH": str(SCRIPT.parent)})
    assert result.status == 0, result.err
    assert set(fetched) - shards == {
        "config.json",
        "model.safetensors.index.json",
        "acestep-v15-turbo/config.json",
        "acestep-v15-turbo/model.safetensors",
    }
    assert len(fetched) == len(set(fetched))
    offline = env | {"HF_HUB_OFFLINE": "1"}
    cached = python(SCRIPT, "--tensor-dir", songs, "--max-steps", 1, "--device", "cpu", cwd=tmp_path, env=offline)
    assert cached.status == 0, cached.err


def test_prepare_downloads_only_what_it_needs(audio_install, hub, tmp_path):
    env, fetched = hub
    write_audio(tmp_path / "audio" / "a.wav")
    (tmp_path / "audio" / "a.caption.txt").write_text("a tone")
    result = python(SCRIPT, "prepare", "audio", "--tensor-dir", "tensors", "--device", "cpu", cwd=tmp_path, env=env)
    assert result.status == 0, result.err
    assert sorted(fetched) == [
        *(f"Qwen3-Embedding-0.6B/{name}" for name in ("config.json", "model.safetensors", "tokenizer.json")),
        *(f"acestep-v15-turbo/{name}" for name in ("config.json", "model.safetensors", "silence_latent.pt")),
        "vae/config.json",
        "vae/diffusion_pytorch_model.safetensors",
    ]


def test_being_offline_is_explained(songs, tmp_path):
    env = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf" / "hub")}
    result = python(SCRIPT, "--tensor-dir", songs, cwd=tmp_path, env=env)
    assert result.status == 2 and "offline" in result.err and "--checkpoint-dir" in result.err
    assert "Traceback" not in result.err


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


def test_a_lent_decoder_comes_back_as_it_was_and_trains_alike_twice(configure, fit, model):
    decoder, null = load_decoder(model), load_null_condition(find_model(str(model)))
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


def test_a_quantised_decoder_is_refused(configure):
    decoder = Foreign()
    decoder.q_proj.weight = torch.nn.Parameter(torch.ones(64, 192, dtype=torch.int8), requires_grad=False)
    with pytest.raises(InputError, match="quantised"):
        train(configure(**FOREIGN), decoder)

"""`make test-gpu` runs these on a GPU, and test_pretend.py on the pretend device."""

import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import acestep_lora
from acestep_lora import load_decoder, train
from acestep_lora.acestep_lora import Engine, Trainer
from acestep_lora.runtime import choose_device
from acestep_lora.speed import kernels
from acestep_lora.speed.trainer_hooks import HOOKS
from acestep_lora.tools.synthetic import write_model, write_songs
from helpers import TINY, adapter_vector, decoder_inputs, distance, metrics, output_of, stop_after, write_audio

DEVICE = choose_device("auto")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE.type == "cpu", reason="there is no GPU")]
cuda_only = pytest.mark.skipif(DEVICE.type != "cuda", reason="there is no CUDA device")
KINDS = [{}, {"adapter_type": "lokr", "lokr_weight_decompose": True}, {"quantize": "int8"}]

# The pretend device takes every operation through Python, so it gets shorter runs of fewer adapted layers.
IS_PRETEND = "pretend_cuda" in sys.modules
BRIEFLY = {"max_steps": 2, "target_modules": ["self_attn.q_proj", "cross_attn.v_proj"]} if IS_PRETEND else {}


@pytest.fixture
def engines(monkeypatch):
    """The engine of each run so far."""
    made = []
    fit = Trainer.fit

    def watched(trainer):
        made.append(trainer.engine)
        return fit(trainer)

    monkeypatch.setattr(Trainer, "fit", watched)
    return made


def test_the_decoder_equals_the_cpus(model):
    inputs = {key: one if one is None else one.to(DEVICE) for key, one in decoder_inputs().items()}
    assert distance(load_decoder(model, DEVICE)(**inputs)[0].cpu(), output_of(model)) < 2e-3  # convolutions use TF32


@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_training_follows_the_cpus(fit, tmp_path, precision, kind):
    settings = {"dropout": 0, "batch_size": 2, "val_split": 0.2, "ema_decay": 0.9, "epochs": 5, **kind}
    if IS_PRETEND and precision != "auto":
        settings["target_mlp"] = False
    fit("gpu", device="auto", precision=precision, **settings)
    fit("cpu", **settings)
    gpu, cpu = (metrics(tmp_path / name, "val_loss")[-1] for name in ("gpu", "cpu"))
    assert gpu["val_loss"] < gpu["base_val_loss"] and gpu["val_loss"] == pytest.approx(cpu["val_loss"], rel=0.05)


def test_resumed_and_checkpointed_equals_unbroken(configure, fit):
    settings = {"device": "auto", "dropout": 0.3} | BRIEFLY
    train(configure(**settings), listeners=[stop_after(1)])
    resumed = fit(resume_from="latest", gradient_checkpointing=True, **settings).adapter_path
    assert distance(adapter_vector(resumed), adapter_vector(fit("unbroken", **settings).adapter_path)) < 1e-3


@cuda_only
@pytest.mark.real_kernels
def test_attention_reaches_a_fused_kernel(fit, tmp_path):
    model = write_model(tmp_path / "model", TINY | {"head_dim": 128, "sliding_window": 128})
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]):
        assert fit(model=model, device="cuda", precision="auto", batch_size=2, cfg_ratio=0.5).finished


@cuda_only
def test_the_allocator_is_capped_during_the_run_only(configure):
    caps = []
    config = configure(device="cuda", max_steps=1)
    train(config, listeners=[lambda event: caps.append(torch.cuda.get_per_process_memory_fraction())])
    assert max(caps) < torch.cuda.get_per_process_memory_fraction()


@cuda_only
@pytest.mark.real_kernels
@pytest.mark.parametrize(
    ("option", "package"), [({"compile": True}, "triton"), ({"optimizer_type": "adamw8bit"}, "bitsandbytes")]
)
def test_the_optional_paths_follow_the_plain_one(fit, tmp_path, option, package):
    pytest.importorskip(package)
    settings = {"device": "cuda", "precision": "auto", "rank": 64, "lr": 1e-3, "max_steps": 3}
    fit("with", **settings, **option)
    fit("without", **settings)
    assert metrics(tmp_path / "with")[-1]["loss"] == pytest.approx(metrics(tmp_path / "without")[-1]["loss"], rel=0.05)


@pytest.fixture
def real_heads(tmp_path):
    """Settings for a small model with the real head size and reach, and songs of odd lengths beyond that reach."""
    layers, frames = (3, [269, 45, 33]) if IS_PRETEND else (4, [601, 333, 777, 45, 513])
    sizes = TINY | {"head_dim": 128, "sliding_window": 128, "num_hidden_layers": layers}
    inputs = {"model": write_model(tmp_path / "model", sizes), "tensor_dir": write_songs(tmp_path / "long", frames, 64)}
    return inputs | {"device": "auto", "precision": "auto", "lr": 1e-3, "val_split": 0.2} | BRIEFLY


def assert_same_course(first, second):
    for key in ("loss", "grad_norm", "val_loss"):
        ours, theirs = ([line[key] for line in metrics(run, key)] for run in (first, second))
        assert ours and ours == pytest.approx(theirs, rel=0.02)


@cuda_only
@pytest.mark.parametrize(
    "kind",
    [*KINDS, {"adapter_type": "dora"}, {"precision": "fp16"}, {"gradient_checkpointing": True, "cfg_ratio": 0.5}]
    + [{"chunk_duration": 1, "batch_size": 4}],
    ids=str,
)
def test_replayed_follows_plain(fit, engines, real_heads, songs, tmp_path, capsys, kind):
    settings = real_heads | {"ema_decay": 0.9, "val_every": 2 if IS_PRETEND else 1, "preserve_dir": songs} | kind
    fit(**settings)
    out = capsys.readouterr().out
    assert "with CUDA graphs" in out
    assert engines[0].runner.graphs.most  # a failure at any time sets this to 0
    fit("plain", cuda_graphs=False, **settings)
    assert_same_course(tmp_path / "run", tmp_path / "plain")


@cuda_only
def test_a_capture_that_fails_leaves_a_working_device(fit, real_heads, monkeypatch, capsys):
    add_noise = acestep_lora.add_noise
    monkeypatch.setattr(acestep_lora, "add_noise", lambda clean, noise, t: add_noise(clean, noise, t + 0 * t.item()))
    assert fit(**real_heads).finished and "a capture failed" in capsys.readouterr().err
    torch.cuda.empty_cache()
    assert torch.randn(4, device="cuda").isfinite().all()


@cuda_only
def test_the_chosen_kernels_follow_the_portable_ones(fit, engines, real_heads, tmp_path, monkeypatch):
    fit(**real_heads)
    has_flash = (
        torch.cuda.get_device_properties(DEVICE).major >= 8 and torch.backends.cuda.is_flash_attention_available()
    )
    assert engines[0].runner.kernels.startswith("flash" if has_flash and kernels.HAS_FUSED_KERNELS else "portable")
    monkeypatch.setattr(kernels, "HAS_FUSED_KERNELS", False)
    fit("portable", **real_heads)
    assert engines[1].runner.kernels.startswith("portable")
    assert_same_course(tmp_path / "run", tmp_path / "portable")


@pytest.mark.parametrize("kind", [*KINDS, {"gradient_checkpointing": True}], ids=str)
def test_offloaded_follows_resident(fit, real_heads, tmp_path, kind):
    fit(offload_layers=4, **real_heads, **kind)
    fit("resident", **real_heads, **kind)
    assert_same_course(tmp_path / "run", tmp_path / "resident")


@pytest.mark.parametrize("kind", [{}, {"adapter_type": "dora"}, KINDS[1]], ids=str)
def test_the_plain_engine_follows_the_fast_one(fit, engines, songs, tmp_path, monkeypatch, capsys, kind):
    settings = {"device": "auto", "precision": "auto", "dropout": 0, "lr": 1e-3, "val_split": 0.2, "ema_decay": 0.9}
    settings |= {"cfg_ratio": 0.5, "preserve_dir": songs} | BRIEFLY | kind
    fit("fast", **settings)
    capsys.readouterr()
    monkeypatch.setitem(HOOKS, "Engine", Engine)
    fit("plain", **settings)
    assert f"Device: {DEVICE}" in capsys.readouterr().out
    assert [type(engine) is Engine for engine in engines] == [False, True]
    assert_same_course(tmp_path / "plain", tmp_path / "fast")


def test_songs_in_and_sound_out(cli, audio_install, tmp_path):
    write_audio(tmp_path / "audio/a.wav")
    found = ["--checkpoint-dir", audio_install]
    assert cli("prepare", tmp_path / "audio", "--tensor-dir", tmp_path / "t", "--instrumental", *found).status == 0
    run = tmp_path / "run"
    training = ["--tensor-dir", tmp_path / "t", "--output-dir", run, "--epochs", 1, "--sample-every", 1]
    assert cli(*training, *found).status == 0
    sampling = ["sample", "--caption", "a", "--adapter", run, "--output", tmp_path / "a.wav", "--duration", 1]
    assert cli(*sampling, "--cover", tmp_path / "audio/a.wav", *found).status == 0
    assert len(list(tmp_path.glob("run/samples/*.wav"))) == 2

"""Cards, collections and faults that the pretend device can stage. test_pretend.py runs these on it."""

import json
import shutil

import pytest
import torch
from pretend_cuda import HOST, alias
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _disable_current_modes

import acestep_lora
import planner
from acestep_lora import InputError, load_decoder, train
from acestep_lora.acestep_lora import flow_loss
from acestep_lora.speed import graphs, hardware, kernels, plan
from acestep_lora.tools.describe.captions import Planner
from acestep_lora.tools.models import Source
from acestep_lora.tools.synthetic import write_model, write_songs
from helpers import (
    FOREIGN,
    TINY,
    Foreign,
    adapter_vector,
    distance,
    edit_song,
    metrics,
    same_adapter,
    stop_after,
    write_audio,
)

GIB = 2**30


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Every operation goes through Python here, so one layer has to do."""
    return write_model(tmp_path_factory.mktemp("model"), TINY | {"num_hidden_layers": 1})


@pytest.fixture
def configure(configure):
    return lambda name="run", **changes: configure(name, **{"device": "cuda", "target_modules": ["k_proj"]} | changes)


def with_rows(folder, counts):
    for path, rows in zip(sorted(folder.glob("*.pt")), counts, strict=True):
        edit_song(path, encoder_hidden_states=torch.randn(rows, 64), encoder_attention_mask=torch.ones(rows))
    return folder


def replays(card):
    return sum(graph.replays for graph in card.graphs)


# Any collection


def test_the_music_trains_by_the_tuned_path_without_a_flag(cli, reference, card, tmp_path):
    music = reference / "music"
    words = ["--tensor-dir", music / "tensors", "--model", music / "model", "--output-dir", tmp_path / "run"]
    words += ["--verbose"]
    status, out, err = cli(*words, "--max-steps", 1, "--gradient-accumulation", 1, "--chunk-duration", 1)
    attention = "flash attention with cuDNN" if card.major >= 8 else "portable attention"
    assert status == 0 and f"Speed: {attention}, with CUDA graphs" in out and not err


def test_seventy_songs_of_unequal_lengths_all_get_a_graph(fit, card, tmp_path):
    songs = write_songs(tmp_path / "many", range(1, 71), 64)
    fit(tensor_dir=songs, epochs=1, gradient_accumulation=70, target_modules=["down_proj"])
    assert len(card.graphs) == 70


def test_chunked_songs_with_conditions_of_all_lengths_share_a_few_graphs(fit, card, tmp_path):
    songs = with_rows(write_songs(tmp_path / "many", range(20, 116), 64, hints=True), range(2, 770, 8))
    settings = {"chunk_duration": 0.4, "batch_size": 4, "val_split": 0.05, "cfg_ratio": 0.15}
    fit(tensor_dir=songs, epochs=1, **settings)
    assert 2 < len(card.graphs) <= 16 and replays(card) > 23


def test_clips_of_equal_length_are_one_replay(configure, card):
    counts = []
    config = configure(chunk_duration=0.8, batch_size=5, gradient_accumulation=1, epochs=3)
    train(config, listeners=[lambda event: event["event"] == "step" and counts.append(replays(card))])
    assert [count - counts[0] for count in counts] == [0, 1, 2] and len(card.graphs) == 1


def test_neither_hints_nor_dropped_conditions_add_graphs(fit, card, tmp_path):
    songs = write_songs(tmp_path / "hinted", [11, 14, 17], 64, hints=True)
    fit(tensor_dir=songs, epochs=1, noise_draws=8, cfg_ratio=0.4)
    assert json.loads((tmp_path / "run/run_config.json").read_text())["hint_ratio"] == 0.5
    assert len(card.graphs) == 3


def test_padding_changes_nothing_that_is_learned(fit, songs, tmp_path):
    with_rows(songs, [1, 70, 9, 33, 130])
    settings = {"chunk_duration": 0.8, "batch_size": 3, "dropout": 0.3, "cfg_ratio": 0.3, "max_steps": 2}
    padded = fit(**settings).adapter_path
    unpadded = fit("cpu", device="cpu", **settings).adapter_path
    assert distance(adapter_vector(padded), adapter_vector(unpadded)) < 1e-4
    losses = ([line["loss"] for line in metrics(tmp_path / name)] for name in ("run", "cpu"))
    assert next(losses) == pytest.approx(next(losses), rel=1e-5)


@pytest.mark.parametrize("longest", [40, 100, 250, 300, 620])
def test_no_condition_is_padded_to_a_size_at_which_cudnn_gives_nan(fit, songs, monkeypatch, longest):
    masked_lengths = set()
    attend = kernels.attend_grouped

    def noting(q, k, v, bias):
        if bias is not None and bias.shape[2] == 1:  # a condition's mask is the same for all queries
            masked_lengths.add(k.shape[1])
        return attend(q, k, v, bias)

    monkeypatch.setattr(kernels, "attend_grouped", noting)
    with_rows(songs, [1, 2, 3, longest // 2, longest])
    fit(chunk_duration=0.4, epochs=1, cuda_graphs=False)
    assert len(masked_lengths) == 3 and max(masked_lengths) >= longest
    assert {length % 16 for length in masked_lengths} == {0} and 64 not in {length % 128 for length in masked_lengths}


@pytest.mark.parametrize("kind", [{}, {"cfg_ratio": 0.5, "chunk_duration": 0.8, "batch_size": 2}], ids=str)
def test_validation_on_learned_songs_is_replayed_and_changes_nothing_that_is_learned(configure, card, kind):
    counts = {}
    settings = kind | {"max_steps": 2, "ema_decay": 0.9, "precision": "bf16"}
    watched = configure("watched", val_every=1, **settings)
    train(watched, listeners=[lambda event: counts.update({event["event"]: replays(card)})])
    assert counts["validation"] - counts["step"] == 16 // watched.batch_size  # two songs at eight timesteps
    unwatched = configure("unwatched", **settings)
    train(unwatched)
    assert not metrics(unwatched.output_dir, "val_loss")
    assert same_adapter(f"{watched.output_dir}/final", f"{unwatched.output_dir}/final")
    plain = configure("plain", val_every=1, cuda_graphs=False, **settings)
    train(plain)
    validations = metrics(watched.output_dir, "val_loss")
    assert [line["held_out"] for line in validations] == [False, False]
    assert validations == metrics(plain.output_dir, "val_loss")


def test_a_preserved_song_that_is_the_longest_costs_no_other_its_graph(configure, card, tmp_path):
    counts = []
    config = configure(preserve_dir=write_songs(tmp_path / "other", [70], 64, seed=3), cfg_ratio=0.5, epochs=1)
    train(config, listeners=[lambda event: counts.append(replays(card))])
    assert counts[-1] - counts[0] == 10


def test_on_rocm_each_shape_runs_once_before_its_capture(fit, card, monkeypatch):
    passes = {}
    add_noise = acestep_lora.add_noise

    def noting(clean, noise, t):
        passes.setdefault(clean.shape[1], []).append("captured" if card.capturing else "plain")
        return add_noise(clean, noise, t)

    plain = fit("plain", cuda_graphs=False)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(acestep_lora, "add_noise", noting)
    assert same_adapter(fit().adapter_path, plain.adapter_path)
    assert [(kinds[0], kinds[-1]) for kinds in passes.values()] == [("plain", "captured")] * 4


# The plan never changes the result


@pytest.mark.parametrize(
    "kind",
    [
        {"cfg_ratio": 0.4, "ema_decay": 0.9, "noise_draws": 2, "precision": "bf16"},
        {"precision": "fp16", "loss_weighting": "min_snr", "adapter_type": "dora"},
        {"adapter_type": "lokr", "lokr_weight_decompose": True, "quantize": "int8"},
    ],
    ids=str,
)
def test_replayed_and_resumed_equals_offloaded_and_checkpointed(configure, fit, card, tmp_path, kind):
    settings = kind | {"tensor_dir": write_songs(tmp_path / "hinted", [30, 41, 23, 56], 64, hints=True)}
    settings |= {"preserve_dir": write_songs(tmp_path / "other", [12], 64, seed=3), "chunk_duration": 0.8}
    settings |= {"val_split": 0.2, "batch_size": 4, "max_steps": 2}
    train(configure(**settings), listeners=[stop_after(1)])
    replayed = fit(resume_from="latest", **settings)
    assert replays(card)
    card.graphs.clear()
    lean = fit("lean", offload_layers=9, gradient_checkpointing=True, **settings)
    assert not card.graphs and same_adapter(replayed.adapter_path, lean.adapter_path)
    assert metrics(tmp_path / "run", "step") == metrics(tmp_path / "lean", "step")


def test_shapes_beyond_the_graphs_memory_run_plainly(fit, card, monkeypatch, capsys):
    monkeypatch.setattr(plan, "GRAPH_BYTES", 7 * GIB)
    some = fit(epochs=1).adapter_path
    assert len(card.graphs) == 2 and "CUDA graphs of 2 of the 4 shapes" in capsys.readouterr().out
    assert same_adapter(some, fit("plain", epochs=1, cuda_graphs=False).adapter_path)


def test_a_bad_update_is_skipped_under_graphs(fit, songs, card):
    edit_song(songs / "song_0001.pt", target_latents=lambda old: old * 1e30)
    assert fit(epochs=1, gradient_accumulation=1).steps == 4 and replays(card) >= 5


def test_other_peoples_code_and_plain_kernels_run_without_graphs(configure, model, card, capsys):
    asked = {"cuda_graphs": True, "max_steps": 1}
    changed = load_decoder(model, "cuda")
    changed.layers[0].forward = changed.layers[0].forward
    train(configure("changed", **asked), changed)
    train(configure("foreign", **asked, **FOREIGN), Foreign().to("cuda"))
    train(configure("loss", **asked), loss=lambda *arguments: flow_loss(*arguments))
    train(configure("offloaded", offload_layers=1, **asked))
    train(configure("plain", fast_kernels=False, **asked))
    assert not card.graphs and capsys.readouterr().err.count("--cuda-graphs does not apply") == 5


# Attention


def attention_during(config):
    """Whether cuDNN may be used while the run trains, and the order in which torch tries the kernels."""
    seen = []

    def look(event):
        order = [SDPBackend(number) for number in torch._C._get_sdp_priority_order()]
        seen.append((torch.backends.cuda.cudnn_sdp_enabled(), order))

    train(config, listeners=[look])
    return seen[0]


@pytest.mark.parametrize("fast_kernels", [True, False])
@pytest.mark.parametrize(("version", "is_used"), [(91500, False), (91501, True)])
def test_an_unsafe_cudnn_is_off_during_the_run_only(configure, card, version, is_used, fast_kernels):
    card.cudnn_version = version
    card.major = 9
    assert attention_during(configure(precision="bf16", max_steps=1, fast_kernels=fast_kernels))[0] == is_used
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_build_without_flash_tries_cudnn_before_the_memory_efficient_kernel(configure, card, capsys):
    card.has_flash = False
    card.major = 8
    before = torch._C._get_sdp_priority_order()
    is_enabled, order = attention_during(configure(precision="bf16", max_steps=1))
    assert is_enabled and order.index(SDPBackend.CUDNN_ATTENTION) < order.index(SDPBackend.EFFICIENT_ATTENTION)
    assert "portable attention with cuDNN" in capsys.readouterr().out
    assert torch._C._get_sdp_priority_order() == before


def test_an_old_card_beside_ours_costs_only_cudnns_attention(configure, card):
    card.has_old_neighbour = True
    assert not attention_during(configure(precision="bf16", max_steps=1))[0]
    assert replays(card) and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("major", "is_cudnn_first"), [(8, False), (9, True), (10, True), (12, False)])
def test_cudnn_comes_before_flash_only_where_torch_puts_it_there(configure, card, major, is_cudnn_first):
    card.major = major
    _, order = attention_during(configure(precision="bf16", max_steps=1, cuda_graphs=False))
    assert order[0] == (SDPBackend.CUDNN_ATTENTION if is_cudnn_first else SDPBackend.FLASH_ATTENTION)


def test_a_torch_that_has_moved_its_private_names_costs_only_flash(fit, card, monkeypatch, capsys):
    def moved(*arguments):
        raise AttributeError("'_OpNamespace' 'aten' object has no attribute '_flash_attention_forward'")

    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    monkeypatch.setattr(kernels, "sliding_flash", moved)
    assert fit(precision="auto", max_steps=1).finished
    out, err = capsys.readouterr()
    assert "portable attention with cuDNN, with CUDA graphs" in out and "flash attention does not work" in err


def chosen_attention(dtype=torch.bfloat16):
    with kernels.best_attention(torch.device("cuda"), dtype, 16) as (_, name):
        return name


def test_flash_and_cudnn_need_16_bits_ampere_and_a_new_torch(card, monkeypatch):
    card.major = 8
    assert chosen_attention() == chosen_attention(torch.float16) == "flash attention with cuDNN"
    assert chosen_attention(torch.float32) == "portable attention"
    card.major = 7
    assert chosen_attention() == "portable attention"
    card.major = 9
    monkeypatch.setattr(kernels, "HAS_FUSED_KERNELS", False)
    assert chosen_attention() == "portable attention"


def test_a_kernel_that_fails_its_trial_is_named_and_left_out(card, monkeypatch, capsys):
    def missing(*arguments):
        raise RuntimeError("No available kernel")

    card.major = 8
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "sliding_flash", lambda q, k, v, attention_window: kernels.attend_grouped(q, k, v, None))
        assert chosen_attention() == "portable attention with cuDNN"
    monkeypatch.setattr(kernels, "attend_in_blocks", missing)
    assert chosen_attention() == "flash attention"
    flash, cudnn = capsys.readouterr().err.splitlines()
    assert "flash attention does not work" in flash and "% off" in flash
    assert "cuDNN's attention does not work here (No available kernel)" in cudnn


# Faults


def wait_in_passes_of(frames, monkeypatch):
    add_noise = acestep_lora.add_noise

    def waiting(clean, noise, t):
        if clean.shape[1] == frames:
            t.item()
        return add_noise(clean, noise, t)

    monkeypatch.setattr(acestep_lora, "add_noise", waiting)


@pytest.mark.parametrize("torch_version", ["2.7", "2.13"])
def test_a_broken_capture_names_its_cause_and_returns_its_memory(fit, monkeypatch, capsys, torch_version):
    def ended_already(index, pool):
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")

    calls = []
    names = {"_cuda_releasePool": lambda index, pool: calls.append("release")}
    if torch_version == "2.7":
        names["_cuda_endAllocateCurrentStreamToPool"] = lambda index, pool: calls.append("end")
    else:
        names["_cuda_endAllocateToPool"] = ended_already
    for name, function in names.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)
    plain = fit("plain", epochs=1, cuda_graphs=False)
    wait_in_passes_of(41, monkeypatch)
    assert same_adapter(fit(epochs=1).adapter_path, plain.adapter_path)
    assert "a capture failed (CUDA error: operation not permitted" in capsys.readouterr().err
    assert calls == (["end", "release"] if torch_version == "2.7" else ["release"])


def test_a_capture_that_ends_well_despite_an_error_releases_nothing_twice(fit, card, monkeypatch, capsys):
    add_noise = acestep_lora.add_noise

    def short_of_memory(*arguments):
        if card.capturing:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return add_noise(*arguments)

    monkeypatch.setattr(graphs, "release_graph_pool", lambda pool: pytest.fail("the graph releases it by itself"))
    monkeypatch.setattr(acestep_lora, "add_noise", short_of_memory)
    assert fit(max_steps=1).finished and "a capture failed (CUDA out of memory)" in capsys.readouterr().err


def test_a_replay_that_reads_stale_inputs_is_noticed(fit, monkeypatch, capsys):
    def unseen_copy(tensor):
        with _disable_current_modes():
            return alias(alias(tensor, HOST).clone(), 0)

    plain = fit("plain", max_steps=1, cuda_graphs=False)
    add_noise = acestep_lora.add_noise
    monkeypatch.setattr(acestep_lora, "add_noise", lambda clean, noise, t: add_noise(clean, unseen_copy(noise), t))
    assert same_adapter(fit(max_steps=1).adapter_path, plain.adapter_path)
    assert "going on without CUDA graphs: a replay differs" in capsys.readouterr().err


@pytest.mark.parametrize("status", ["CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED"])
def test_a_library_without_memory_gets_a_leaner_plan(configure, fit, card, monkeypatch, capsys, status):
    def fail(graph):
        raise RuntimeError(f"CUDA error: {status} when calling `create(handle)`")

    def fail_from_now(event):
        if event["step"] == 1:
            monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", fail)

    unbroken = fit("unbroken", max_steps=2, cuda_graphs=False)
    result = train(configure(max_steps=2), listeners=[fail_from_now])
    assert same_adapter(result.adapter_path, unbroken.adapter_path)
    assert "going on without CUDA graphs: out of memory" in capsys.readouterr().err


def test_the_allocators_cap_leaves_the_libraries_a_reserve_and_respects_the_callers(card):
    cuda = torch.device("cuda", 0)
    with hardware.use_device(cuda):
        assert card.allocator_cap * card.total_bytes == pytest.approx(card.free_bytes - hardware.CUDA_RESERVE_BYTES)
    card.allocator_cap = 0.25
    with hardware.use_device(cuda):
        assert hardware.free_memory(cuda) == 6 * GIB
    assert card.allocator_cap == 0.25


def test_a_card_that_is_too_small_is_refused_with_the_remedies(fit, monkeypatch):
    def short_of_memory(*arguments):
        raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")

    monkeypatch.setattr(acestep_lora, "add_noise", short_of_memory)
    with pytest.raises(InputError, match="out of memory on the longest song.*--chunk-duration.*--no-target-mlp"):
        fit(target_modules=None)


def test_too_little_host_memory_for_the_offloaded_layers_is_refused_with_the_remedies(fit, card, monkeypatch):
    card.free_bytes = hardware.CUDA_RESERVE_BYTES + 1000
    monkeypatch.setattr(hardware, "free_host_memory", lambda: 1000)
    with pytest.raises(InputError, match="of host memory.*--quantize int8, --no-target-mlp"):
        fit(target_modules=None)


def test_xl_on_a_card_without_bf16_is_refused_before_its_weights_are_needed(fit, xl_model, card, tmp_path):
    card.major = 7
    (tmp_path / "xl").mkdir()
    shutil.copy(xl_model / "config.json", tmp_path / "xl")
    with pytest.raises(InputError, match="XL is reported to overflow fp16"):
        fit(model=tmp_path / "xl", precision="auto")


@pytest.fixture
def without_compiler(card, monkeypatch):
    from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

    def by_an_outer_product(rotary, x, position_ids):
        """As in transformers up to 5.17."""
        angles = torch.bmm(rotary.inv_freq.to(x.device)[None, :, None], position_ids[:1, None].float()).mT
        return angles.cos().repeat(1, 1, 2).to(x.dtype), angles.sin().repeat(1, 1, 2).to(x.dtype)

    monkeypatch.setattr(Qwen3RotaryEmbedding, "forward", by_an_outer_product)
    card.has_compiler = False


def test_captions_need_no_compiler(without_compiler, tmp_path):
    source = Source("mine", planner.write_planner(tmp_path / "planner"))
    assert Planner(source, torch.device("cuda", 0)).caption(torch.tensor([0, 5])) == planner.CAPTION


def test_preparing_needs_no_compiler(prepared, audio_install, without_compiler, tmp_path):
    write_audio(tmp_path / "audio/a.wav")
    assert prepared("--instrumental", into="on_cpu").status == 0
    assert prepared("--instrumental", "--device", "cuda", into="on_card").status == 0
    on_card, on_cpu = (torch.load(next(tmp_path.glob(f"{name}/*.pt"))) for name in ("on_card", "on_cpu"))
    assert distance(on_card["encoder_hidden_states"], on_cpu["encoder_hidden_states"]) < 1e-3


@pytest.mark.parametrize(("most_frames", "decodes_on"), [(50, "cuda"), (0, "cpu")])
def test_previews_fit_a_card_with_little_memory_left(
    fit, audio_install, tmp_path, monkeypatch, most_frames, decodes_on
):
    from diffusers.models.autoencoders.autoencoder_oobleck import OobleckDecoder

    forward = OobleckDecoder.forward
    devices = set()

    def within_memory(decoder, latents):
        if latents.is_cuda and latents.shape[-1] > most_frames:
            raise torch.OutOfMemoryError("CUDA out of memory")
        devices.add(latents.device.type)
        return forward(decoder, latents)

    monkeypatch.setattr(OobleckDecoder, "forward", within_memory)
    songs = write_songs(tmp_path / "one", [55], 64)
    fit(tensor_dir=songs, checkpoint_dir=audio_install, epochs=1, sample_every=1)
    assert devices == {decodes_on} and len(list(tmp_path.glob("run/samples/*.wav"))) == 2

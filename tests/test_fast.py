"""Each fast path against the plain one."""

import contextlib
import dataclasses
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import acestep_lora
from acestep_lora import fast, load_decoder, train
from acestep_lora.acestep_lora import flow_loss, make_scaler, preservation_pass, training_pass, validation_pass, windows
from acestep_lora.data import to_batch
from acestep_lora.decoder import Attend, Norm
from acestep_lora.tools.synthetic import write_songs
from helpers import (
    FOREIGN,
    Foreign,
    adapter_vector,
    assert_alike,
    decoder_inputs,
    distance,
    edit_song,
    metrics,
    output_and_gradient,
    plain_decoder,
    same_adapter,
    stop_after,
)


@pytest.mark.parametrize("sharpness", [1, 10])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_over_few_keys_is_as_exact_as_the_fused_kernel(sharpness, masked):
    torch.manual_seed(0)
    inputs = [(size * torch.randn(2, 4, 200, 128)).bfloat16().requires_grad_() for size in (sharpness, 1, 1)]
    mask = torch.full((2, 1, 200, 200), -torch.inf).triu(9).bfloat16() if masked else None
    weights = torch.randn(2, 4, 200, 128).bfloat16()
    exact = F.scaled_dot_product_attention(*(one.double() for one in inputs), mask if mask is None else mask.double())
    outputs = fast.attend_by_products(*inputs, mask), F.scaled_dot_product_attention(*inputs, mask), exact
    assert not torch.equal(outputs[0], outputs[1])
    results = [[out, *torch.autograd.grad(out, inputs, weights.to(out.dtype))] for out in outputs]
    for ours, fused, truth in zip(*results, strict=True):
        assert distance(ours, truth) < 2 * distance(fused, truth)


def test_no_tensor_grows_with_the_square_of_the_length(model):
    class Largest(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.values = max(self.values, result.numel())
            return result

    decoder, sizes = load_decoder(model), []
    for frames in (2048, 4096):
        with Largest() as largest:
            output_and_gradient(lambda inputs: decoder(**inputs)[0], decoder_inputs(frames))
        sizes.append(largest.values)
    assert sizes[1] <= 2.05 * sizes[0]


@pytest.mark.parametrize("frames", [1, 37, 120])
@pytest.mark.parametrize("songs_a_batch", [1, 2])
def test_the_fast_decoder_equals_the_plain_one(xl_model, frames, songs_a_batch):
    inputs = decoder_inputs(frames, songs=songs_a_batch)
    results = output_and_gradient(lambda inputs: load_decoder(xl_model)(**inputs)[0], inputs)
    expected = output_and_gradient(lambda inputs: plain_decoder(xl_model)(**inputs)[0], inputs)
    assert max(map(distance, results, expected)) < 1e-5


def test_weights_that_the_caller_trains_get_their_gradient(model):
    gradients = []
    for decoder in (load_decoder(model), plain_decoder(model)):
        decoder.requires_grad_()(**decoder_inputs())[0].square().sum().backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in decoder.parameters()]))
    assert distance(*gradients) < 1e-5


@pytest.mark.parametrize("shift", [None, torch.linspace(-1, 1, 16).view(1, 1, 16)])
def test_the_fused_norm_equals_the_plain_one(shift):
    gain = torch.linspace(0.5, 2, 16).view(1, 1, 16)
    plain = Norm(16, 1e-6)
    assert_alike(lambda x: fast.fused_norm(x, gain, shift, 1e-6), lambda x: plain.normalise(x, gain, shift), (1, 5, 16))


@pytest.mark.parametrize("length", [1, 7, 8, 9, 16, 17, 50])
@pytest.mark.parametrize("reach", [8, None])
def test_attention_in_blocks_equals_the_plain_form(length, reach):
    assert_alike(fast.BlockedAttend(reach), Attend(reach), (2, length, 4, 16), (2, length, 2, 16), (2, length, 2, 16))


def test_the_gradient_of_the_stream_is_never_transposed(model):
    decoder = load_decoder(model)
    layouts = []

    def watch(layer, inputs, x):
        x.register_hook(lambda gradient: layouts.append(gradient.is_contiguous()))

    for layer in decoder.layers:
        layer.register_forward_hook(watch)
    output_and_gradient(lambda inputs: decoder(**inputs)[0], decoder_inputs(37))
    assert layouts == [True, True]


def missing_kernel(q, k, v, reach):
    raise RuntimeError("USE_FLASH_ATTENTION was not enabled for build.")


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        (fast.attend_in_blocks, None),
        (lambda q, k, v, reach: fast.attend_grouped(q, k, v, None), "% off"),
        (missing_kernel, "was not enabled"),
    ],
)
def test_flash_is_used_only_if_it_really_works(monkeypatch, capsys, kernel, complaint):
    assert fast.best_attention(torch.device("cpu"), torch.bfloat16, 16) is fast.BlockedAttend
    monkeypatch.setattr(fast, "should_have_flash", lambda device, dtype: True)
    monkeypatch.setattr(fast, "sliding_flash", kernel)
    chosen = fast.best_attention(torch.device("cpu"), torch.bfloat16, 16)
    assert chosen is (fast.BlockedAttend if complaint else fast.FlashAttend)
    assert (complaint or "") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("is_built", "capability", "is_new_torch", "dtype", "expected"),
    [
        (True, 8, True, torch.float16, True),
        (False, 8, True, torch.bfloat16, False),
        (True, 7, True, torch.float16, False),
        (True, 9, False, torch.bfloat16, False),
        (True, 9, True, torch.float32, False),
    ],
)
def test_where_flash_is_tried(monkeypatch, is_built, capability, is_new_torch, dtype, expected):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: is_built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    monkeypatch.setattr(fast, "HAS_FUSED_KERNELS", is_new_torch)
    assert fast.should_have_flash(torch.device("cuda"), dtype) == expected


def test_the_sliding_flash_call_fits_its_operator_in_both_directions():
    q, k, v = (torch.empty(1, 301, heads, 128, device="meta").bfloat16().requires_grad_() for heads in (16, 8, 8))
    gradients = torch.autograd.grad(fast.FlashAttend(128)(q, k, v).sum(), (q, k, v))
    assert [gradient.shape for gradient in gradients] == [q.shape, k.shape, v.shape]


@pytest.mark.parametrize("kind", [{"dropout": 0.3, "gradient_checkpointing": True}, {"adapter_type": "lokr"}], ids=str)
def test_compile_serves_every_length_and_learns_the_same(configure, fit, songs, monkeypatch, kind):
    edit_song(songs / "song_0000.pt", encoder_attention_mask=torch.arange(769) < 45)  # more rows than any has tokens
    torch._dynamo.reset()
    counts = []
    stats = torch._dynamo.utils.counters["stats"]
    stats.clear()
    # The same tracing as the default backend's, without a C++ compiler.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    settings = {"epochs": 1, "gradient_accumulation": 1, "target_modules": ["k_proj"], **kind}
    compiled = train(
        configure(compile=True, **settings), listeners=[lambda event: counts.append(stats["unique_graphs"])]
    )
    assert set(counts) == {2}  # a sliding layer and a full one, both before the first step
    assert distance(adapter_vector(compiled.adapter_path), adapter_vector(fit("plain", **settings).adapter_path)) < 1e-3


# CUDA graphs


class Tape(TorchDispatchMode):
    """Notes operations with their very tensors, as a capture does, and refuses those that wait for the device."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.overwritten = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_forbidden = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if is_forbidden or operation is torch.ops.aten.lift_fresh.default:
            raise RuntimeError(f"{operation} is not permitted when the stream is capturing")
        if operation._schema.is_mutable:
            self.overwritten.append((args[0].detach(), args[0].clone()))
        result = operation(*args, **kwargs)
        if not operation.is_view:
            # A graph holds addresses, so it does not follow a parameter whose data is swapped later.
            fixed = tree_map(lambda x: x.detach() if isinstance(x, torch.Tensor) else x, (args, kwargs, result))
            self.operations.append((operation, *fixed))
        return result

    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)

    @torch.autocast("cpu", enabled=False)
    def replay(self):
        for operation, args, kwargs, result in self.operations:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@pytest.fixture
def tapes(monkeypatch):
    """Stands in for CUDA's graphs on the CPU: no Python runs in a replay, and a capture changes nothing."""
    recorded = []

    class Recorder:
        def warm_up(self, work):
            return work()

        def record(self, work):
            tape = Tape()
            try:
                with tape:
                    result = work()
            finally:
                tape.undo()
            recorded.append(tape)
            return tape.replay, result

    monkeypatch.setattr(fast, "can_record", lambda device: True)
    monkeypatch.setattr(fast, "CudaRecorder", Recorder)
    return recorded


@pytest.mark.parametrize(
    "settings",
    [
        {"cfg_ratio": 0.4, "ema_decay": 0.9, "gradient_checkpointing": True, "noise_draws": 2, "precision": "bf16"},
        {"precision": "fp16", "loss_weighting": "min_snr", "adapter_type": "dora", "dataset_repeats": 2},
        {"adapter_type": "lokr", "lokr_weight_decompose": True, "quantize": "int8", "scheduler_type": "linear"},
    ],
    ids=str,
)
def test_replayed_equals_plain_also_across_a_resume(configure, fit, tapes, tmp_path, capsys, settings):
    other = write_songs(tmp_path / "other", [12], 64, seed=3)
    settings = settings | {"val_split": 0.2, "val_every": 2, "preserve_dir": other, "max_steps": 4}
    settings["target_modules"] = ["k_proj"]
    train(configure(**settings), listeners=[stop_after(1)])
    replayed = fit(resume_from="latest", **settings)
    assert tapes and capsys.readouterr().out.count("with CUDA graphs") == 2
    tapes.clear()
    plain = fit("plain", cuda_graphs=False, **settings)
    assert not tapes and "without CUDA graphs" in capsys.readouterr().out
    assert same_adapter(replayed.adapter_path, plain.adapter_path)
    assert metrics(tmp_path / "run", "step") == metrics(tmp_path / "plain", "step")


def test_under_graphs_a_batch_goes_a_song_at_a_time_and_bad_updates_are_skipped(fit, tapes, songs):
    edit_song(songs / "song_0001.pt", target_latents=lambda old: old * 1e30)
    settings = {"batch_size": 2, "gradient_accumulation": 1, "chunk_duration": 0.8, "dropout": 0}
    replayed = fit(**settings)
    assert len(tapes) == 3 and replayed.steps == 4  # the songs differ only in their three numbers of rows
    plain = fit("plain", cuda_graphs=False, **settings)
    assert distance(adapter_vector(replayed.adapter_path), adapter_vector(plain.adapter_path)) < 1e-4


def test_the_graphs_are_bounded_and_further_shapes_run_plainly(fit, tapes, monkeypatch):
    monkeypatch.setattr(fast, "MOST_GRAPHS", 2)
    assert same_adapter(fit().adapter_path, fit("plain", cuda_graphs=False).adapter_path) and len(tapes) == 2


@pytest.mark.parametrize("fault", ["waits", "waits later", "stale", "out of memory"])
def test_graphs_that_fail_are_given_up_with_a_word(fit, tapes, monkeypatch, capsys, fault):
    plain = fit("plain", cuda_graphs=False)
    noised = acestep_lora.noised
    replay = Tape.replay

    def waiting(clean, noise, t):
        if fault == "waits" or clean.shape[1] == 41:
            t.item()
        return noised(clean, noise, t)

    def short_of_memory(tape):
        if len(tapes) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        replay(tape)

    if fault.startswith("waits"):
        monkeypatch.setattr(acestep_lora, "noised", waiting)
    elif fault == "stale":
        monkeypatch.setattr(acestep_lora, "noised", lambda clean, noise, t: noised(clean, stale(noise), t))
    else:
        monkeypatch.setattr(Tape, "replay", short_of_memory)
    assert same_adapter(fit().adapter_path, plain.adapter_path)
    reason = {"stale": "a replay differs", "out of memory": "out of memory"}.get(fault, "a capture failed")
    assert f"going on without CUDA graphs: {reason}" in capsys.readouterr().err


def stale(tensor):
    """The same values, by a way that a capture does not see, so that a replay keeps the first ones."""
    with torch.utils._python_dispatch._disable_current_modes():
        return tensor.clone()


def test_a_callers_loss_a_foreign_module_and_offloading_run_without_graphs(configure, tapes, capsys):
    asked = {"cuda_graphs": True, "max_steps": 1}
    train(configure("loss", **asked), loss=lambda *arguments: flow_loss(*arguments))
    train(configure("foreign", **asked, **FOREIGN), Foreign())
    train(configure("offloaded", offload_layers=1, **asked))
    assert not tapes and capsys.readouterr().err.count("--cuda-graphs does not apply") == 3


class OneDevice(TorchDispatchMode):
    """The meta device lets a CPU tensor join in where a GPU would refuse it. Reading a value fails there anyway."""

    operations = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [one for one in tree_leaves([args, kwargs]) if isinstance(one, torch.Tensor)]
        devices = {one.device.type for one in tensors if one.ndim and one.numel()}
        assert devices <= {"meta"}, operation
        self.operations += 1
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [{"adapter_type": "dora"}, {"adapter_type": "lokr", "lokr_weight_decompose": True}])
def test_no_pass_touches_the_cpu_or_waits_for_the_device(inside, monkeypatch, kind):
    meta = torch.device("meta")
    monkeypatch.setattr(acestep_lora.acestep_lora, "autocast", lambda model: contextlib.nullcontext())

    def count_operations(run):
        model = dataclasses.replace(run.model, decoder=run.model.decoder.to(meta), device=meta)
        for layer in run.adapter.layers.values():
            layer.mask = run.adapter.mask.to(meta)
        batch = to_batch(next(windows(run.data, 0, 0)).batches[0], model.null_condition, meta)
        scaler = make_scaler(meta, run.config)
        with OneDevice() as watched:
            assert training_pass(batch, model, scaler, flow_loss, run.config).is_meta
            assert preservation_pass(batch, model, scaler, run.adapter).is_meta
            assert validation_pass(batch, model).is_meta
        return watched.operations

    settings = {"batch_size": 2, "chunk_duration": 0.9, "cfg_ratio": 0.5, "quantize": "int8", "layers": "1"}
    assert inside(count_operations, gradient_checkpointing=True, loss_weighting="min_snr", **settings, **kind) > 1000

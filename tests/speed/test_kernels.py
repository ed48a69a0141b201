"""Each fast kernel against the plain one."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from acestep_lora import load_decoder
from acestep_lora.decoder import Attend, Norm
from acestep_lora.speed.kernels import BlockedAttend, FlashAttend, fused_norm
from acestep_lora.speed.padding import PaddedConditions, accept_padded_conditions
from helpers import assert_alike, decoder_inputs, distance, output_and_gradient, plain_decoder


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
    assert_alike(lambda x: fused_norm(x, gain, shift, 1e-6), lambda x: plain.normalise(x, gain, shift), (1, 5, 16))


@pytest.mark.parametrize("length", [1, 7, 8, 9, 16, 17, 50])
@pytest.mark.parametrize("attention_window", [8, None])
def test_attention_in_blocks_equals_the_plain_form(length, attention_window):
    assert_alike(
        BlockedAttend(attention_window),
        Attend(attention_window),
        (2, length, 4, 16),
        (2, length, 2, 16),
        (2, length, 2, 16),
    )


def test_the_gradient_of_the_stream_is_never_transposed(model):
    decoder = load_decoder(model)
    layouts = []

    def watch(layer, inputs, x):
        x.register_hook(lambda gradient: layouts.append(gradient.is_contiguous()))

    for layer in decoder.layers:
        layer.register_forward_hook(watch)
    output_and_gradient(lambda inputs: decoder(**inputs)[0], decoder_inputs(37))
    assert layouts == [True, True]


def test_the_sliding_flash_call_fits_its_operator_in_both_directions():
    q, k, v = (torch.empty(1, 301, heads, 128, device="meta").bfloat16().requires_grad_() for heads in (16, 8, 8))
    gradients = torch.autograd.grad(FlashAttend(128)(q, k, v).sum(), (q, k, v))
    assert [gradient.shape for gradient in gradients] == [q.shape, k.shape, v.shape]


@pytest.mark.parametrize("make", [load_decoder, plain_decoder])
@pytest.mark.parametrize("rows", [[5], [16, 1, 7], [1, 1, 16]], ids=str)
def test_padded_conditions_give_the_unpadded_result(model, make, rows):
    decoder = make(model)
    accept_padded_conditions(decoder)
    conditions = [torch.randn(count, 64) for count in rows]
    padded = torch.cat([*conditions, 100 * torch.randn(16 * len(rows) - sum(rows), 64)])
    inputs = decoder_inputs(songs=len(rows))
    results = (
        output_and_gradient(lambda inputs: decoder(**inputs)[0], inputs | changes)
        for changes in (
            {"encoder_hidden_states": PaddedConditions(padded, torch.tensor(rows))},
            {"encoder_hidden_states": conditions},
        )
    )
    assert max(map(distance, *results)) < 1e-5

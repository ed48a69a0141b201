import pytest
import torch
import torch.nn.functional as F

from acestep_lora.runtime import CPU
from acestep_lora.speed.loading import PackedLinear, load_packed
from acestep_lora.tools.models import find_model
from helpers import assert_alike, decoder_inputs, distance, output_of


def test_int8_is_close_and_a_quarter_of_the_size(model):
    decoder = load_packed(find_model(str(model)), CPU, torch.float32, int8=True, offloaded=0).decoder
    assert 0 < distance(decoder(**decoder_inputs())[0], output_of(model)) < 0.03
    assert {layer.weight.dtype for layer in decoder.layers.modules() if isinstance(layer, torch.nn.Linear)} == {
        torch.int8
    }


def test_int8_equals_its_unpacked_weight_and_keeps_no_copy_of_it():
    layer = PackedLinear(torch.randn(6, 8).index_fill(0, torch.tensor(2), 0), True, torch.float32)
    assert_alike(layer, lambda x: F.linear(x, layer.weight.float() * layer.row_scales), (3, 8))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        out = layer(torch.randn(3, 8, requires_grad=True))
    kept = [*saved, *(value for value in vars(out.grad_fn).values() if isinstance(value, torch.Tensor))]
    assert [tensor.dtype for tensor in kept if tensor.numel() >= 48] == [torch.int8]


@pytest.mark.parametrize("kind", ["lora", "lokr"])
def test_an_adapter_trained_on_int8_works_on_the_plain_model(fit, model, kind):
    int8, plain = (fit(how, adapter_type=kind, quantize=how).adapter_path for how in ("int8", "none"))
    base = output_of(model)
    assert 0 < distance(output_of(model, int8) - base, output_of(model, plain) - base) < 0.3

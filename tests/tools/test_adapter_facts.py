"""What can be told of an adapter without its base model."""

import pytest
import torch

from acestep_lora import load_decoder
from acestep_lora.checkpoint import AdapterWeights
from acestep_lora.tools.adapters.facts import base_size, change_by_layer, module_change
from acestep_lora.tools.adapters.reading import read_adapter


@pytest.mark.parametrize("kind", ["lora", "lokr"])
def test_the_size_of_change_is_that_of_the_weights(fit, model, kind):
    adapter, decoder = read_adapter(fit(adapter_type=kind).adapter_path), load_decoder(model)
    names = [name for name in adapter.modules if name.startswith("layers.1.")]
    changes = torch.cat([module_change(adapter, name, decoder.get_submodule(name).weight).flatten() for name in names])
    assert change_by_layer(adapter)[1] == pytest.approx(changes.square().mean().sqrt().item(), rel=1e-4)


@pytest.mark.parametrize(("shape", "size"), [((2048, 2048), "2B"), ((4096, 2560), "XL"), ((8, 8), "neither 2B nor XL")])
def test_the_base_size_follows_from_the_shapes(shape, size):
    factors = {"lora_A": torch.ones(1, shape[1]), "lora_B": torch.ones(shape[0], 1)}
    assert base_size(AdapterWeights({}, {"layers.3.self_attn.q_proj": factors})) == size

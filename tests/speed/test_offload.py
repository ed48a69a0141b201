import pytest
import torch

from acestep_lora import load_decoder
from acestep_lora.runtime import CPU
from acestep_lora.speed.loading import load_packed
from acestep_lora.speed.offload import Offload
from acestep_lora.tools.models import find_model
from acestep_lora.tools.synthetic import SMALL, write_model
from helpers import metrics, same_adapter


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deep"), SMALL | {"num_hidden_layers": 5})


@pytest.mark.parametrize(
    "settings",
    [
        {"offload_layers": 99, "gradient_checkpointing": True, "precision": "bf16", "ema_decay": 0.9},
        {"offload_layers": 4, "gradient_checkpointing": False, "adapter_type": "dora", "layers": "1-2"},
        {"offload_layers": 3, "quantize": "int8", "adapter_type": "lokr", "lokr_weight_decompose": True},
        {"offload_layers": 1, "quantize": "int8", "adapter_type": "dora", "target_mlp": True},
    ],
    ids=str,
)
def test_offloaded_equals_resident(fit, deep_model, songs, tmp_path, settings):
    settings = settings | {"model": deep_model, "val_split": 0.2, "preserve_dir": songs, "max_steps": 2}
    offloaded = fit(**settings)
    resident = fit("resident", **settings | {"offload_layers": 0})
    assert same_adapter(offloaded.adapter_path, resident.adapter_path)
    assert metrics(tmp_path / "run", "step") == metrics(tmp_path / "resident", "step")


def test_offloaded_layers_share_two_slots(inside, deep_model):
    def storages(run):
        matrices = [layer.mlp.up_proj.weight for layer in run.model.decoder.layers]
        return len({matrix.untyped_storage().data_ptr() for matrix in matrices})

    counts = [inside(storages, model=deep_model, offload_layers=count) for count in (0, 4, 99)]
    assert counts == [5, 3, 2]


def test_offloaded_layers_load_straight_to_the_host(deep_model):
    model = load_packed(find_model(str(deep_model)), torch.device("meta"), torch.bfloat16, int8=False, offloaded=3)
    homes = [{weight.device.type for weight in layer.parameters()} for layer in model.decoder.layers]
    assert homes == [{"cpu"}] * 3 + [{"meta"}] * 2


def test_memory_that_cannot_be_pinned_is_copied_more_slowly(model, monkeypatch, capsys):
    def refuse(tensor):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch.Tensor, "pin_memory", refuse)
    offload = Offload(CPU)
    offload.pins = True
    for layer in load_decoder(model).layers:
        offload.add(layer)
    assert len(offload.stored) == 2 and capsys.readouterr().err.count("cannot be pinned") == 1

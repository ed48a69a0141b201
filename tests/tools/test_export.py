"""The export/ folder of a finished run."""

import shutil

import pytest
from huggingface_hub import ModelCard

import acestep_lora
from acestep_lora import load_decoder, train
from acestep_lora.acestep_lora import find_hooks, flow_loss
from acestep_lora.tools.adapters import export
from acestep_lora.tools.adapters.facts import module_change
from acestep_lora.tools.adapters.reading import read_adapter
from helpers import FOREIGN, Foreign, Page, decoder_inputs, distance, output_of, same_adapter, snapshot, stop_after
from loaders import through_comfyui, through_lycoris, through_peft, write_random_adapter

KINDS = {
    "lora": {},
    "dora": {"adapter_type": "dora"},
    "lokr": {"adapter_type": "lokr"},
    "decomposed lokr": {"adapter_type": "lokr", "lokr_weight_decompose": True},
}


@pytest.mark.parametrize("is_callers", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_both_files_are_right_in_their_apps(configure, model, tmp_path, kind, is_callers):
    if is_callers:
        save = train(configure("v1.0", model=None, **KINDS[kind]), load_decoder(model)).adapter_path
    else:
        save = train(configure("v1.0", **KINDS[kind])).adapter_path
    folder = tmp_path / "v1.0/export"
    assert sorted(path.name for path in folder.iterdir()) == ["v1_0", "v1_0.safetensors"]
    expected = output_of(model, save)
    official = through_lycoris if kind.endswith("lokr") else through_peft
    for loader, name in ((official, "v1_0"), (through_comfyui, "v1_0.safetensors")):
        assert distance(loader(load_decoder(model), folder / name)(**decoder_inputs())[0], expected) < 1e-5
    assert distance(output_of(model), expected) > 1e-2
    assert ModelCard.load(folder / "v1_0/README.md").data.pipeline_tag == "text-to-audio"


@pytest.mark.parametrize("memory", [{"quantize": "int8", "offload_layers": 2}, {"precision": "bf16"}])
def test_the_file_for_comfyui_goes_by_the_models_own_weights(fit, cli, tmp_path, memory):
    fit(adapter_type="dora", max_steps=2, **memory)
    cli("convert", tmp_path / "run", tmp_path / "mine.safetensors", "--for", "comfyui")
    assert (tmp_path / "run/export/run.safetensors").read_bytes() == (tmp_path / "mine.safetensors").read_bytes()


@pytest.mark.parametrize("kind", ["dora", "decomposed lokr"])
def test_any_module_is_exported_with_the_plain_engine_too(configure, tmp_path, monkeypatch, kind):
    hooks = find_hooks()
    hooks.Engine = hooks.Engine.__base__
    monkeypatch.setattr(acestep_lora, "find_hooks", lambda: hooks)
    decoder = Foreign()
    save = train(configure(**FOREIGN, **KINDS[kind]), decoder).adapter_path
    adapter = read_adapter(save)
    expected = decoder.q_proj.weight + module_change(adapter, "q_proj", decoder.q_proj.weight)
    assert distance(through_comfyui(decoder, tmp_path / "run/export/run.safetensors").q_proj.weight, expected) < 1e-5


def uphill(prediction, target, t):
    return -flow_loss(prediction, target, t)


def test_an_export_does_not_outlive_its_run(configure, fit, tmp_path):
    run = tmp_path / "run"
    fit(max_steps=1)
    assert (run / "export/run.safetensors").exists()
    train(configure(max_steps=3, resume_from="latest"), listeners=[stop_after(2)])
    assert not (run / "export").exists()
    fit(max_steps=3, resume_from="latest")
    assert same_adapter(run / "export/run", run / "final")

    run.rename(tmp_path / "renamed")
    fit("renamed", adapter_type="lokr", overwrite=True)
    written = ["renamed.safetensors", "renamed/README.md", "renamed/lokr_weights.safetensors"]
    assert sorted(snapshot(tmp_path / "renamed/export")) == written
    train(configure("renamed", val_split=0.2, overwrite=True), loss=uphill)
    assert not (tmp_path / "renamed/export").exists()


def test_what_the_user_put_there_or_edited_stays(fit, tmp_path):
    folder = tmp_path / "run/export"
    fit(max_steps=1)
    (folder / "run/README.md").write_text("my card")
    shutil.copy(folder / "run.safetensors", folder / "first try.safetensors")
    users = {name: digest for name, digest in snapshot(folder).items() if name[0] == "f" or name.endswith(".md")}
    fit(max_steps=2, overwrite=True)
    assert len(users) == 2 and users.items() < snapshot(folder).items()
    assert same_adapter(folder / "run", tmp_path / "run/final")

    theirs = write_random_adapter(tmp_path / "theirs", "lora") / "adapter_model.safetensors"
    shutil.copy(theirs, folder / "run.safetensors")
    fit(max_steps=3, overwrite=True)
    assert (folder / "run.safetensors").read_bytes() == theirs.read_bytes()
    assert same_adapter(folder / "run_2", tmp_path / "run/final")
    assert "export/run_2.safetensors" in Page(tmp_path / "run").text


def test_a_failed_export_is_said_and_resuming_makes_it(fit, capsys, tmp_path, monkeypatch):
    def full_disk(*arguments):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(export, "write_for_comfyui", full_disk)
        assert fit(max_steps=1).finished
    assert "No space left" in capsys.readouterr().err and not (tmp_path / "run/export").exists()
    assert "Use final/ (step 1)." in Page(tmp_path / "run").text
    fit(max_steps=1, resume_from="latest")
    assert same_adapter(tmp_path / "run/export/run", tmp_path / "run/final")

"""A run's export/ folder."""

import json
import os
import re
import shutil

import pytest
from huggingface_hub import ModelCard

import acestep_lora
from acestep_lora import RunError, load_decoder, train
from acestep_lora.acestep_lora import find_hooks, flow_loss
from acestep_lora.tools.adapters import export
from acestep_lora.tools.adapters.facts import module_change
from acestep_lora.tools.adapters.reading import read_adapter
from helpers import (
    FOREIGN,
    Foreign,
    Page,
    checkpoint_steps,
    decoder_inputs,
    distance,
    output_of,
    posix_only,
    printed_commands,
    same_adapter,
    snapshot,
    stop_after,
)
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


def test_an_export_stays_until_it_is_replaced_and_does_not_outlive_its_run(configure, fit, tmp_path):
    run = tmp_path / "run"
    fit(max_steps=1)
    assert (run / "export/run.safetensors").exists()
    train(configure(max_steps=3, resume_from="latest"), listeners=[stop_after(2)])
    assert same_adapter(run / "export/run", run / "checkpoints/step_000001")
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
    assert str(folder / "run_2.safetensors") in Page(tmp_path / "run").text


def full_disk(*arguments):
    raise OSError("No space left on device")


@posix_only
def test_a_failed_export_fails_the_command_keeps_the_old_one_and_gives_its_line(cli, flags, tmp_path, monkeypatch):
    run = tmp_path / "run"
    cli(*flags)
    before = snapshot(run / "export")
    with monkeypatch.context() as patch:
        patch.setattr(export, "write_for_comfyui", full_disk)
        status, out, err = cli(*flags, "--epochs", 2, "--resume-from", "latest")
    assert status == 1 and "No space left" in err and snapshot(run / "export") == before
    assert "not exported yet" in out and "not exported yet" in Page(run).text
    (words,) = printed_commands(err)
    assert cli(*words).status == 0
    assert same_adapter(run / "export/run", run / "final") and snapshot(run / "export").keys() == before.keys()


def test_a_stop_exports_a_measured_save_after_its_checkpoint(configure, tmp_path, monkeypatch):
    run = tmp_path / "run"
    settings = {"val_split": 0.2, "val_every": 2, "epochs": 4}
    train(configure(**settings), listeners=[stop_after(1)])
    assert not (run / "export").exists()
    train(configure(resume_from="latest", **settings), listeners=[stop_after(3)])
    assert same_adapter(run / "export/run", run / "best") and "so far, of step 2" in Page(run).text

    monkeypatch.setattr(export, "write_for_comfyui", full_disk)
    with pytest.raises(RunError, match="(?s)No space left.*--resume-from latest"):
        train(configure(resume_from="latest", **settings), listeners=[stop_after(5)])
    assert checkpoint_steps(run)[-1] == 5


def test_a_kill_between_two_renames_leaves_every_file_there_and_ours(fit, cli, tmp_path, monkeypatch):
    run = tmp_path / "run"
    fit(max_steps=1)
    names = snapshot(run / "export").keys()
    replace = os.replace

    def killed_at_the_single_file(source, target):
        if target == run / "export/run.safetensors":
            raise OSError("killed")
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="killed"):
        patch.setattr(os, "replace", killed_at_the_single_file)
        fit(max_steps=2, resume_from="latest")
    assert names <= snapshot(run / "export").keys()
    assert "not exported yet" in cli("inspect", run).out
    assert cli("convert", run).status == 0
    assert snapshot(run / "export").keys() == names
    assert same_adapter(run / "export/run.safetensors", run / "final")


def test_an_overwriting_run_that_is_stopped_at_once_still_gets_the_name(configure, fit, cli, tmp_path):
    run = tmp_path / "run"
    fit(max_steps=1)
    cli("convert", run / "final")

    def ctrl_c(event):
        if event["event"] == "start":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(configure(overwrite=True), listeners=[ctrl_c])
    fit(resume_from="latest")
    assert sorted(path.name for path in (run / "export").iterdir()) == ["run", "run.safetensors"]
    assert same_adapter(run / "export/run", run / "final")


def test_an_export_of_the_last_release_is_known_and_replaced(fit, cli, tmp_path):
    run = tmp_path / "run"
    fit(max_steps=1)
    record = json.loads((run / ".exported.json").read_text())
    del record["recommended"]
    (run / ".exported.json").write_text(json.dumps(record))
    assert json.loads(cli("inspect", run, "--json").out)["export"] == str(run / "export/run")
    run = run.rename(tmp_path / "renamed")
    fit("renamed", max_steps=2, resume_from="latest")
    assert sorted(path.name for path in (run / "export").iterdir()) == ["renamed", "renamed.safetensors"]


@pytest.mark.parametrize("kind", KINDS)
def test_convert_makes_any_save_ready_for_both_apps_at_any_strength(fit, cli, model, tmp_path, kind):
    run = tmp_path / "run"
    fit(max_steps=3, save_every_steps=1, lr=1e-3, **KINDS[kind])
    own = snapshot(run / "export")
    save = run / "checkpoints/step_000002"
    base = output_of(model)
    official = through_lycoris if kind.endswith("lokr") else through_peft
    for strength, name in ((1, "run_step2"), (0.5, "run_step2_strength0_5"), (0.5, "run_step2_strength0_5")):
        status, out, _ = cli("convert", save, "--strength", strength)
        assert status == 0 and f"{name}.safetensors into models/loras" in out
        is_exact = strength == 1 or kind != "decomposed lokr"
        assert is_exact or re.search(r"This one's change is 0\.\d% off", out)
        for loader, place in ((official, name), (through_comfyui, f"{name}.safetensors")):
            output = loader(load_decoder(model), run / "export" / place)(**decoder_inputs())[0]
            assert distance(output - base, output_of(model, save, strength) - base) < (1e-3 if is_exact else 1e-2)
    whole = snapshot(run / "export/run_step2")
    assert cli("convert", run / "export/run_step2_strength0_5").status == 0
    assert snapshot(run / "export/run_step2") == whole
    assert own.items() < snapshot(run / "export").items() and len(list((run / "export").iterdir())) == 6


def test_a_checkpoint_and_its_average_get_different_names(fit, cli, tmp_path):
    fit(max_steps=2, ema_decay=0.9)
    save = tmp_path / "run/checkpoints/step_000002"
    for path, name in ((save, "run_step2_unaveraged"), (save / "ema", "run_step2")):
        cli("convert", path)
        assert same_adapter(tmp_path / "run/export" / name, path)


def test_an_adapter_outside_a_run_needs_a_place_and_takes_a_strength_too(cli, model, tmp_path):
    theirs = write_random_adapter(tmp_path / "theirs", "lora")
    status, _, err = cli("convert", theirs)
    assert status == 2 and "name the folder to write" in err
    assert cli("convert", theirs, "--strength", 0.5, tmp_path / "half").status == 0
    assert distance(output_of(model, tmp_path / "half"), output_of(model, theirs, 0.5)) < 1e-5


def test_after_going_back_the_answer_says_what_the_export_still_holds(configure, fit, capsys, tmp_path):
    settings = {"val_split": 0.2, "val_every": 2, "save_every_steps": 2}
    fit(**settings)
    train(configure(resume_from=tmp_path / "run/checkpoints/step_000002", **settings), listeners=[stop_after(3)])
    assert "The files below hold an earlier export, of step 4." in capsys.readouterr().out

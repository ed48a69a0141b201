"""The `merge` command."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from acestep_lora import load_adapter, load_decoder
from acestep_lora.tools.adapters.facts import module_change
from acestep_lora.tools.adapters.reading import read_adapter
from helpers import decoder_inputs, distance, output_of, snapshot
from loaders import write_random_adapter

pytestmark = pytest.mark.official_versions


@pytest.mark.parametrize(
    "kind", [{}, {"adapter_type": "lokr"}, {"adapter_type": "lokr", "lokr_weight_decompose": True}]
)
@pytest.mark.parametrize("strength", [1, 0.5])
def test_merged_equals_adapted_and_all_else_is_kept(fit, cli, xl_model, tmp_path, kind, strength):
    base = shutil.copytree(xl_model, tmp_path / "base")
    (base / "modeling.py").write_text("raise SystemExit")
    adapter, before, merged = fit(model=base, layers="0", **kind).adapter_path, snapshot(base), tmp_path / "merged"
    assert (
        cli("merge", "--model", base, "--adapter", adapter, "--output-dir", merged, "--strength", strength).status == 0
    )
    assert (
        distance(output_of(merged), output_of(base, adapter, strength))
        < 1e-5
        < distance(output_of(merged), output_of(base))
    )
    assert snapshot(base) == before and snapshot(merged).keys() == before.keys()
    assert torch.equal(output_of(base, adapter, 0), output_of(base))
    changed = {
        key
        for shard in base.glob("*.safetensors")
        for (key, old), new in zip(load_file(shard).items(), load_file(merged / shard.name).values(), strict=True)
        if not torch.equal(old, new)
    }
    assert changed == {f"decoder.{name}.weight" for name in read_adapter(adapter).modules}


def test_merge_keeps_bf16_and_tells_what_rounding_costs(fit, cli, model, tmp_path):
    words = ["merge", "--adapter", fit().adapter_path, "--output-dir"]
    assert cli(*words, tmp_path / "full").err == ""
    assert distance(output_of(tmp_path / "full"), output_of(model, tmp_path / "run")) < 0.01
    assert {one.dtype for one in load_file(tmp_path / "full/model.safetensors").values()} == {torch.bfloat16}
    assert "rounding" in cli(*words, tmp_path / "faint", "--strength", 0.01).err
    assert cli(*words, tmp_path / "full").status == cli(*words, model / "inside").status == 2


def test_several_adapters_each_add_their_own_change_of_the_base(cli, xl_model, tmp_path):
    strengths = {"dora": 0.7, "decomposed lokr": -0.4, "lora": 1.5}
    folders = [write_random_adapter(tmp_path / kind, kind, rows=128, columns=80) for kind in strengths]
    words = ["--adapter", *folders, "--strength", *strengths.values(), "--output-dir", tmp_path / "merged"]
    assert cli("merge", "--model", xl_model, *words).status == 0
    loaded = load_decoder(xl_model)
    summed = load_decoder(xl_model)
    for folder, strength in zip(folders, strengths.values(), strict=True):
        load_adapter(loaded, folder, strength)
        adapter = read_adapter(folder)
        for name in adapter.modules:
            summed.get_submodule(name).weight += strength * module_change(
                adapter, name, loaded.get_submodule(name).weight
            )
    expected = summed(**decoder_inputs())[0]
    assert distance(loaded(**decoder_inputs())[0], expected) < 1e-5 < distance(output_of(xl_model), expected)
    assert distance(output_of(tmp_path / "merged"), expected) < 1e-5

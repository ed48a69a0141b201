"""The `merge` command."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from acestep_lora.checkpoint import read_adapter
from helpers import (
    distance,
    output_of,
    snapshot,
)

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

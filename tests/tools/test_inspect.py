"""The `inspect` command on runs and adapters."""

import json

from acestep_lora import train
from helpers import (
    stop_after,
)


def test_inspect_a_run_and_its_adapter(configure, fit, cli, tmp_path):
    train(configure(adapter_type="lokr", val_split=0.2), listeners=[stop_after(3)])
    facts = json.loads(cli("inspect", tmp_path / "run", "--json").out)
    assert (facts["finished"], facts["step"], facts["total_steps"], facts["resumable"]) == (False, 3, 4, [3])
    fit(adapter_type="lokr", val_split=0.2, resume_from="latest")
    assert "finished: yes" in cli("inspect", tmp_path / "run").out
    facts = json.loads(cli("inspect", tmp_path / "run/final", "--json").out)
    assert (facts["adapter_type"], facts["modules"], facts["training"]["step"]) == ("lokr", 16, 4)
    assert facts["training"]["base_model"]["name"] == "acestep-v15-turbo"
    assert "as trained" in facts["loaders"]["official"] and "cannot" in facts["loaders"]["diffusers"]
    assert "lokr linear dim: 2" in cli("inspect", tmp_path / "run/checkpoints/step_000003").out

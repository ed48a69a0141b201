"""torch's private names. test_kernels.py calls the sliding flash kernel, and test_engine.py compiles."""

from pathlib import Path

import torch

from acestep_lora.speed.torch_internals import is_compiler_error
from helpers import same_adapter


def test_torch_still_has_its_private_names():
    assert torch.cpu._is_avx512_bf16_supported() in (True, False)
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::_amp_update_scale_", "CPU")
    assert is_compiler_error(torch._dynamo.exc.Unsupported("")) and not is_compiler_error(RuntimeError())
    declared = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text(encoding="utf-8")
    assert "def _cuda_releasePool(" in declared
    assert "def _cuda_endAllocateToPool(" in declared or "def _cuda_endAllocateCurrentStreamToPool(" in declared


def test_a_torch_that_does_not_tell_of_native_bf16_trains_in_fp32(fit, monkeypatch, capsys):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert fit(precision="auto", max_steps=1).finished and "Device: cpu, in fp32" in capsys.readouterr().out


def test_a_torch_that_has_moved_a_setting_of_its_compiler_trains_uncompiled(fit, monkeypatch, capsys):
    plain = fit("plain", max_steps=1)
    monkeypatch.delitem(torch.fx.experimental._config._config, "use_duck_shape")
    assert same_adapter(fit(compile=True, max_steps=1).adapter_path, plain.adapter_path)
    assert "--compile does not work with torch" in capsys.readouterr().err

"""The `demo` command."""

import re

from helpers import Page


def test_the_demo_learns_and_replaces_no_real_run(cli, fit, tmp_path):
    status, out, _ = cli("demo", "--output-dir", tmp_path / "demo")
    ours, base = map(float, re.findall(r"\d\.\d+", out.splitlines()[-1]))
    assert status == 0 and ours < 0.7 * base and Page(tmp_path / "demo").tags.count("svg") == 6
    fit(max_steps=1)
    assert cli("demo", "--output-dir", tmp_path / "run").status == 2

"""Runs the commands that a page of the docs shows, as they are written there."""

import re
import shlex

from helpers import ROOT


def commands_under(page, heading):
    """The words after `acestep-lora` of each command in the `sh` blocks between this heading and the next."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    commands = []
    is_wanted = False
    for title, block in re.findall(r"^#+ ([^\n]*)$|^```(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if title:
            is_wanted = title == heading
        elif is_wanted and block.startswith("sh\n"):
            lines = block.removeprefix("sh\n").replace("\\\n", " ").splitlines()
            commands += [words for line in lines if (words := shlex.split(line, comments=True))]
    assert commands, f"{page} shows no command under {heading!r}"
    assert all(words[0] == "acestep-lora" for words in commands), commands
    return [words[1:] for words in commands]


def work_in(folder, install, monkeypatch):
    """Makes the docs' relative paths mean this folder, and their model names the tiny models."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ACESTEP_CHECKPOINTS_DIR", str(install))


def run_recipe(cli, page, heading):
    """Each command's outcome. All must succeed."""
    outcomes = []
    for words in commands_under(page, heading):
        outcomes.append(cli(*words))
        assert outcomes[-1].status == 0, f"{shlex.join(words)}\n{outcomes[-1].err}"
    return outcomes

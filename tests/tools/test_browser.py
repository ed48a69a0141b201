"""The scripts of report.html and compare.html, in a real browser. `make test-browser` runs these."""

import shutil

import pytest

from acestep_lora import train
from acestep_lora.tools.report import page as report_page
from helpers import stop_after

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.usefixtures("audio_install")
QUIET = ["--disable-background-networking", "--disable-component-update", "--autoplay-policy=no-user-gesture-required"]


@pytest.fixture
def tab():
    if not shutil.which("chromium"):
        pytest.skip("there is no chromium on the PATH")
    errors = []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        tab = browser.new_page()
        tab.on("pageerror", lambda error: errors.append(error))
        tab.clock.install()
        yield tab
        browser.close()
    assert not errors


def wait_for_the_reload(tab):
    with tab.expect_navigation():
        tab.clock.fast_forward(31_000)


def seek(tab, number, seconds):
    script = """([number, seconds]) => new Promise(done => {
        const player = document.querySelectorAll("audio")[number];
        player.addEventListener("seeked", done, { once: true });
        player.addEventListener("loadedmetadata", () => player.currentTime = seconds, { once: true });
        if (player.readyState) player.currentTime = seconds; else { player.preload = "metadata"; player.load(); }
    })"""
    tab.evaluate(script, [number, seconds])


def position_after_play(tab, number):
    script = """async number => {
        const player = document.querySelectorAll("audio")[number];
        player.playbackRate = 0.1;
        await player.play();
        player.pause();
        return player.currentTime;
    }"""
    return pytest.approx(tab.evaluate(script, number), abs=0.1)


def test_an_open_tab_follows_a_stop_a_resume_and_a_new_run(configure, fit, tab, tmp_path):
    train(configure(), listeners=[stop_after(2)])
    tab.goto((tmp_path / "run/report.html").as_uri())
    assert "was stopped" in tab.inner_text("body")
    fit(resume_from="latest")
    wait_for_the_reload(tab)
    assert "Step 6 of 6. The run has ended." in tab.inner_text("body")
    fit(overwrite=True, max_steps=1)
    wait_for_the_reload(tab)
    assert "Step 1 of 1." in tab.inner_text("body")


def test_a_reload_keeps_open_sections_and_positions(fit, tab, tmp_path, monkeypatch):
    monkeypatch.setattr(report_page, "PREVIEWS_SHOWN", 2)
    fit(sample_every=1)
    tab.goto((tmp_path / "run/report.html").as_uri())
    tab.locator("summary").last.click()
    seek(tab, 1, 0.6)
    wait_for_the_reload(tab)
    assert tab.eval_on_selector_all("details", "all => all.map(one => one.open)") == [False, True]
    assert position_after_play(tab, 1) == 0.6


def test_a_player_goes_on_from_the_others_moment_unless_it_was_moved(fit, cli, tab, tmp_path):
    fit(max_steps=2, save_every_steps=1)
    words = ["--caption", "a", "--duration", 2, "--steps", 1, "--output-dir", tmp_path / "out"]
    assert cli("compare", tmp_path / "run", *words).status == 0
    tab.goto((tmp_path / "out/compare.html").as_uri())
    seek(tab, 0, 1.5)
    assert position_after_play(tab, 0) == 1.5
    assert position_after_play(tab, 1) == 1.5
    seek(tab, 2, 0.5)
    assert position_after_play(tab, 2) == 0.5

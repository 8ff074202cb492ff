import json
import shlex
import shutil

import pytest

import ehat

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.mark.skipif(BROWSER is None, reason="Chromium is not installed")
def test_the_report_in_a_browser(ehat_says, run, clock, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    ehat_says(f"search {run} --latency_ms 5 --evo_iter 1 --output_dir {tmp_path}/out")
    results, events = json.loads((tmp_path / "out" / "results.json").read_text()), []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=BROWSER).new_page(offline=True)
        for event in "pageerror", "dialog", "request":
            page.on(event, lambda what: events.append(what))
        page.goto((tmp_path / "out" / "report.html").as_uri())

        points = page.locator("#front .scatterlayer .point")
        assert points.count() == results["scored"] + len(results["front"]) + 1
        assert "limit 5" in page.text_content("#front")
        points.last.hover(force=True)
        winner = ehat.Subnet(**results["winner"]["subnet"])
        assert str(winner) in page.text_content("#front .hovertext")
        latencies = page.locator("#latency .scatterlayer .point")
        assert latencies.count() == 100 + len(results["finalists"])
        assert page.locator("#progress .scatterlayer .js-line").count() == 1

        assert "/<b>&amp;/text" in page.inner_text("h1")
        assert "<img src=x onerror=alert(1)>" in page.inner_text("body")
        assert page.locator("body b, body img").count() == 0 and len(events) == 1
        commands = page.inner_text("pre").splitlines()
    for command in commands:
        ehat_says(shlex.join(shlex.split(command)[1:]))
    assert (tmp_path / "out" / "model" / "model.safetensors").exists()

"""Views in a real browser. Both sites are answered by the test, so nothing leaves the machine."""

import gzip
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import piper
from piper.viz import to_perfetto
from piper.viz.perfetto import handover
from support.timelines import ODD, odd_plan, recorded

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

# Like the real one, it takes a while to load, and ignores a trace until it has answered a PING.
PERFETTO = """<script>
let ready = false;
setTimeout(() => addEventListener('message', event => {
  if (event.data === 'PING') { ready = true; event.source.postMessage('PONG', event.origin); }
  else if (ready) (window.given ??= []).push(event.data.perfetto);
}), 300);
</script>"""
PLAN = odd_plan()
COMPARISON = piper.compare(piper.simulate(PLAN, piper.costs.Fixed(1, 1, 1)), recorded(PLAN))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=offline)


def showing(browser, *things, theme="", **options):
    context = browser.new_context(**options)
    body = f'<body style="{theme}">{"".join(each._repr_html_() for each in things)}'
    for site, html in (("http://localhost", body), (handover.ORIGIN, PERFETTO)):
        page = {"body": html, "content_type": "text/html; charset=utf-8"}
        context.route(f"{site}/**", lambda route, _, page=page: route.fulfill(**page))
    page = context.new_page()
    page.on("dialog", lambda dialog: pytest.fail("a tag ran as a script"))
    page.goto("http://localhost/notebook")
    return page


def test_hovering_shows_details(browser):
    page = showing(browser, COMPARISON, COMPARISON, PLAN.graph)
    tips = page.get_by_role("tooltip")
    page.locator("rect", has_text="B 2 on devices 2, 3").nth(1).hover()
    expect(tips).to_have_count(1)
    assert f"{ODD}={ODD}" in tips.inner_text() and "2 s, from 9 s" in tips.inner_text()
    page.locator("svg a", has_text="send F 3").hover()
    expect(tips).to_have_count(1)
    assert (
        PLAN.graph.select(piper.where(KIND="transfer", PASS="F", MB=3))[0].id in tips.inner_text()
    )
    page.mouse.move(0, 0)
    expect(tips).to_have_count(0)


def test_the_button_hands_the_trace_over_once(browser, tmp_path):
    page = showing(browser, COMPARISON)
    with page.expect_popup() as opened:
        page.get_by_role("button", name="Open in Perfetto").click()
    opened.value.wait_for_function("window.given")
    page.wait_for_timeout(300)
    [data] = opened.value.evaluate("given.map(trace => [...new Uint8Array(trace.buffer)])")
    assert (
        gzip.decompress(bytes(data)) == to_perfetto(COMPARISON, tmp_path / "a.pftrace").read_bytes()
    )


@pytest.mark.parametrize("ink", ["rgb(0, 0, 0)", "rgb(238, 238, 238)"])
def test_a_static_page_shows_them_in_its_theme(browser, ink):
    page = showing(browser, COMPARISON, PLAN.graph, theme=f"color:{ink}", java_script_enabled=False)
    for text in ("device 3", "solid: data"):
        label = page.locator("svg text", has_text=text).first
        expect(label).to_be_visible()
        expect(label).to_have_css("fill", ink)

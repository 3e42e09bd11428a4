"""Views in a real browser. Both sites are answered by the test, so nothing leaves the machine."""

import functools
import gzip
import inspect
import io
import re
import shutil

import pytest
import torch
from PIL import Image, ImageColor
from playwright.sync_api import expect, sync_playwright

import piper
from piper import where
from piper.viz import chart, dag, palette, to_perfetto
from piper.viz.perfetto import handover
from support.timelines import ODD, SIZES, odd_plan, plan_of, recorded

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
LONG_PLAN = plan_of(microbatches=100)
LONG_CHART = chart(piper.simulate(LONG_PLAN, piper.costs.Fixed(1, 1, 1)))
WIDE_PICTURE = dag(plan_of(microbatches=12).graph, overview=False)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=offline)


@functools.cache
def html_of(thing):
    return thing._repr_html_()


def showing(browser, *things, theme="", **options):
    context = browser.new_context(**options)
    body = f'<body style="min-height:4000px;{theme}">{"".join(map(html_of, things))}'
    for site, html in (("http://localhost", body), (handover.ORIGIN, PERFETTO)):
        page = {"body": html, "content_type": "text/html; charset=utf-8"}
        context.route(f"{site}/**", lambda route, _, page=page: route.fulfill(**page))
    page = context.new_page()
    page.on("dialog", lambda dialog: pytest.fail("a tag ran as a script"))
    page.on("pageerror", lambda error: pytest.fail(f"a script failed: {error}"))
    page.goto("http://localhost/notebook")
    return page


def box(page, *lines):
    """The box of a graph that begins with these lines."""
    return page.locator("[data-box]", has_text=re.compile("^" + re.escape("".join(lines)))).first


def cell(page, name):
    return page.locator(f'[data-hint^="{name}"]')


def press(page, name, times=1):
    for _ in range(times):
        page.get_by_role("button", name=name).first.click()


def centre(element):
    place = element.bounding_box()
    return place["x"] + place["width"] / 2, place["y"] + place["height"] / 2


def width(element):
    """On the screen, and without its outline."""
    return element.evaluate("shape => shape.getBBox().width * shape.getScreenCTM().a")


def zoom_at(page, x, y, notches):
    page.mouse.move(x, y)
    page.keyboard.down("Control")
    for _ in range(notches):
        page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def drag(page, x, y, dx):
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + dx, y, steps=3)
    page.mouse.up()


def test_hovering_shows_details(browser):
    page = showing(browser, COMPARISON, COMPARISON, PLAN.graph)
    tips = page.get_by_role("tooltip")
    cell(page, "B 2 on devices 2, 3").nth(1).hover()
    expect(tips).to_have_count(1)
    assert f"{ODD}={ODD}" in tips.inner_text() and "2 s, from 9 s" in tips.inner_text()
    box(page, "send F 3").hover()
    expect(tips).to_have_count(1)
    assert PLAN.graph.select(where(KIND="transfer", PASS="F", MB=3))[0].id in tips.inner_text()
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
def test_pictures_take_the_theme_of_the_page(browser, ink):
    page = showing(browser, COMPARISON, PLAN.graph, theme=f"color:{ink}")
    for text in ("device 3", "solid: data"):
        label = page.locator("svg text", has_text=text).first
        expect(label).to_be_visible()
        expect(label).to_have_css("fill", ink)


def test_without_scripts_they_are_images_on_white(browser):
    dark = "color:white;background:black"
    page = showing(browser, LONG_CHART, PLAN.graph, theme=dark, java_script_enabled=False)
    expect(page.get_by_role("button", name="Zoom in")).to_have_count(0)
    expect(page.locator("img")).to_have_count(2)
    for image in page.locator("img").all():
        pixels = Image.open(io.BytesIO(image.screenshot())).convert("RGB")
        assert 500 < pixels.width <= page.viewport_size["width"]
        counts = {colour: count for count, colour in pixels.getcolors(2**24)}
        assert max(counts, key=counts.get) == (255, 255, 255)
        assert counts[ImageColor.getrgb(palette.ACTIVITIES["B"])] > 1000


def test_a_graph_starts_fitted_zooms_about_the_pointer_pans_and_resets(browser):
    page = showing(browser, WIDE_PICTURE)
    for each in (box(page, "F 0"), box(page, "update")):
        expect(each).to_be_in_viewport(ratio=1)
    target = box(page, "send F 9")
    (x, y), fitted = centre(target), width(target)
    zoom_at(page, x, y, 4)
    assert width(target) > 4 * fitted and centre(target) == pytest.approx((x, y), abs=5)
    zoomed_x, _ = centre(target)
    drag(page, x, y, -100)
    assert centre(target)[0] == pytest.approx(zoomed_x - 100, abs=1)
    expect(page.get_by_role("region")).to_have_count(0)  # a drag is no click
    press(page, "Reset")
    assert (*centre(target), width(target)) == pytest.approx((x, y, fitted))
    press(page, "Zoom out")
    drag(page, x, y, -100)
    assert (*centre(target), width(target)) == pytest.approx((x, y, fitted), abs=0.01)


@pytest.mark.parametrize("thing", [WIDE_PICTURE, LONG_CHART], ids=["graph", "chart"])
def test_a_plain_wheel_scrolls_the_page(browser, thing):
    page = showing(browser, thing)
    press(page, "Zoom in")
    svg = page.locator("svg").first
    zoomed = svg.evaluate("svg => svg.outerHTML")
    page.mouse.move(*centre(svg))
    page.mouse.wheel(0, 50)
    page.wait_for_function("scrollY === 50")
    assert svg.evaluate("svg => svg.outerHTML") == zoomed


def test_a_click_marks_and_lists_the_neighbours_of_a_box(browser):
    page = showing(browser, WIDE_PICTURE)
    box(page, "F 3", "PP=1").click()
    details = page.get_by_role("region")
    expect(details).to_contain_text("MB=3")
    expect(details.get_by_role("button", name="Go to")).to_have_text(
        [
            re.compile("^send F 3"),
            re.compile(r"^F 2, PP=1.*\(by order\)"),
            re.compile("^B 3, PP=1"),
            re.compile(r"^F 4, PP=1.*\(by order\)"),
            re.compile("^update"),
        ]
    )
    unfaded = page.locator("[data-box]:not([style*=opacity]) > text:first-of-type")
    assert sorted(unfaded.all_text_contents()) == ["B 3", "F 2", "F 3", "F 4", "send F 3", "update"]
    press(page, "Go to B 3")
    expect(details.locator("b")).to_contain_text("B 3, PP=1")
    expect(box(page, "B 3", "PP=1")).to_be_in_viewport(ratio=1)
    assert width(box(page, "B 3", "PP=1")) > 60  # it has come close enough to read
    press(page, "Close")
    expect(details).to_have_count(0)
    expect(unfaded).to_have_count(page.locator("[data-box]").count())


def test_a_click_shows_the_source_line_as_text(browser):
    def loss(model, batch):
        return model(batch).square().mean()  # <img src=x onerror='alert(1)'> & "more"

    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    graph = piper.capture(loss, model, torch.ones(2, 2), optimizer=optimizer, tags={"LAYER": "*"})
    page = showing(browser, dag(graph.tag(where(), **{ODD: ODD}), where(PASS="F")))
    page.locator("[data-box]").last.click()
    details = page.get_by_role("region").text_content()
    assert f"test_browser.py:{loss.__code__.co_firstlineno + 1}" in details
    assert inspect.getsource(loss).splitlines()[1].strip() in details
    assert f"{ODD}={ODD}" in details and "Neighbours not drawnB.r1.m0" in details


def test_a_chart_zooms_along_time_only(browser):
    page = showing(browser, LONG_CHART)
    target = cell(page, "F 50 on devices 0, 1")
    label = page.locator(".piper-time text", has_text=re.compile("^50$")).first
    (x, y), fitted, height = centre(target), width(target), target.bounding_box()["height"]
    expect(label).to_be_hidden()
    zoom_at(page, x, y, 8)
    assert width(target) > 20 * fitted
    assert target.bounding_box()["height"] == pytest.approx(height, abs=1)
    expect(label).to_be_visible()
    assert centre(label)[0] == pytest.approx(centre(target)[0], abs=1)
    assert label.evaluate("text => text.getScreenCTM().a") == pytest.approx(1, abs=0.001)
    drag(page, x, y, 100)
    # This pass runs from 200 s to 204 s.
    tick = page.locator(".piper-ticks text", has_text=re.compile("^200 s$"))
    assert centre(tick)[0] == pytest.approx(centre(target)[0] - width(target) / 2, abs=1)
    beside = centre(page.locator("svg text", has_text="devices 0, 1").first)
    assert page.evaluate("([x, y]) => document.elementFromPoint(x, y).tagName", beside) == "svg"
    press(page, "Reset")
    assert width(target) == pytest.approx(fitted)
    expect(label).to_be_hidden()
    expect(page.locator(".piper-ticks text").first).to_have_text("0")


def test_a_click_pins_a_cell_and_views_do_not_interfere(browser):
    page = showing(browser, PLAN, PLAN, PLAN.graph)
    first, second = cell(page, "B 2 on devices 2, 3").all()
    others = page.locator(".piper").evaluate_all("views => views.slice(1).map(v => v.innerHTML)")
    first.click()
    press(page, "Zoom in")
    assert width(first) == pytest.approx(2 * width(second))
    expect(page.get_by_role("region")).to_contain_text(f"{ODD}={ODD}")
    assert centre(page.locator(".piper-pinned")) == pytest.approx(centre(first), abs=0.1)
    assert others == [view.inner_html() for view in page.locator(".piper").all()[1:]]
    press(page, "Close")
    expect(page.locator(".piper-pinned")).to_have_count(0)


def test_a_click_pins_a_point_of_a_plot(browser):
    strategies = [piper.recipe(pp=pp, microbatches=2, over="LAYER") for pp in (1, 2)]
    graph, costs = piper.synthetic(2, **SIZES), piper.costs.Fixed(1, 1, 1)
    candidates = piper.search(graph, costs=costs, strategies=strategies)
    page = showing(browser, candidates)
    page.locator("[data-hint]").last.click()
    expect(page.get_by_role("region")).to_contain_text(candidates[0].name)

"""The web page, driven in headless Chromium."""

import base64
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>bold</b> markup'
TOKEN = "page-token-0123456789"

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need `chromium` on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def page(browser):
    """Fails its test on a script error, a breach of the CSP, or a request to elsewhere."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request))
        yield page
        assert faults == []


@pytest.fixture(scope="module")
def server(start_shared, new_project):
    server = start_shared(new_project(), "serve", "index.yml")
    server.index(
        *({"id": f"boat{n}", "text": f"River boats {n}.", "tags": {"n": n}} for n in range(7)),
        {"id": "cafe", "text": "The Café opens early. It has a terrace."},
        {"id": MARKUP, "text": MARKUP, "tags": {"title": MARKUP + "!", MARKUP: MARKUP}},
    )
    return server


def titles(page):
    return page.locator(".match h2")


def test_search_options_paging_and_links_by_keyboard(page, server):
    page.goto(server.url)
    expect(page.get_by_role("heading", name="Search this index")).to_be_visible()
    page.keyboard.type("boat")
    # Past the two buttons to the modes, back from hybrid to keyword, then to top-k and filter.
    for key in ("Tab", "Tab", "Tab", "ArrowLeft", "Tab", "3", "Tab"):
        page.keyboard.press(key)
    page.keyboard.type('{"n": {"$gte": 2}}\n')
    expect(titles(page)).to_have_text(["boat2", "boat3", "boat4"])
    expect(page.locator(".passage mark")).to_have_text(["boats"] * 3)
    expect(page.get_by_role("button", name="Previous")).to_be_disabled()
    page.get_by_role("button", name="Next").press("Enter")
    expect(titles(page)).to_have_text(["boat5", "boat6"])
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    shared = page.url
    page.go_back()
    expect(titles(page)).to_have_text(["boat2", "boat3", "boat4"])
    page.goto(shared)
    expect(titles(page)).to_have_text(["boat5", "boat6"])
    expect(page.get_by_label("Keyword")).to_be_checked()
    page.get_by_role("button", name="Previous").focus()
    page.keyboard.press("/")
    expect(page.get_by_label("Query")).to_be_focused()


def test_a_passage_opens_into_the_whole_text(page, server):
    page.goto(f"{server.url}/?q=cafe&retrieval=keyword")
    expect(page.locator(".passage mark")).to_have_text("Café")
    page.get_by_role("button", name="Whole text").click()
    expect(page.locator(".whole")).to_have_text("The Café opens early. It has a terrace.")


def test_markup_stays_text_and_fits_a_phone(page, server):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(server.url)
    page.get_by_label("Query").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(titles(page).first).to_have_text(MARKUP + "!")
    page.get_by_role("button", name="Whole text").first.click()
    expect(page.locator(".whole")).to_have_text(MARKUP)
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    page.get_by_role("button", name="More like this").first.click()
    expect(page.locator("#example b")).to_have_text(MARKUP + "!")
    assert page.locator("main img, main script").count() == 0
    assert page.evaluate("window.ran") is None


def test_empty_and_error_states(page, server):
    page.goto(f"{server.url}/?q=zebra&retrieval=keyword")
    expect(page.get_by_role("heading", name="No matches")).to_be_visible()
    for filter, words in (("{", "not valid JSON"), ('{"n": {"$gtt": 1}}', "Did you mean $gt?")):
        page.get_by_label("Filter").fill(filter)
        page.get_by_label("Filter").press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_label("Filter")).to_have_attribute("aria-invalid", "true")
    page.goto(f"{server.url}/?q=zebra")
    page.context.set_offline(True)
    page.get_by_label("Query").fill("terrace")
    page.get_by_label("Query").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.context.set_offline(False)
    page.get_by_role("button", name="Try again").click()
    expect(titles(page).first).to_have_text("cafe")


def test_it_follows_the_system_theme_until_told_otherwise(page, server):
    page.goto(server.url)
    light, dark = "rgb(247, 247, 244)", "rgb(16, 20, 19)"
    expect(page.locator("html")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_css("background-color", dark)
    page.get_by_role("button", name="light and dark").click()
    page.reload()
    expect(page.locator("html")).to_have_css("background-color", light)


def test_the_graph_shows_queues_errors_and_the_bottleneck(page, server):
    server.post("search", 409, data=["corrupt"])
    page.goto(f"{server.url}/#flow")
    expect(page.locator("#index-flow path")).to_have_count(7)
    moody = page.locator("#query-flow").get_by_label("moody")
    expect(moody.locator(".errors")).to_have_text("1")
    hold = server.project.write("hold-slow", "")
    with ThreadPoolExecutor() as pool:
        try:
            for _ in range(3):
                pool.submit(server.ids, "slow")
            expect(moody).to_contain_class("bottleneck")
            expect(page.locator("#query-flow .verdict")).to_contain_text("3 of 32 requests")
        finally:
            hold.unlink()
    expect(moody.locator(".rate")).not_to_have_text("0/s")


def test_a_dropped_or_pasted_gif_finds_its_like(page, start, new_project, gifs, data_uri):
    project = new_project(pictures=True)
    project.write("tokens.yml", f"- {{token: {TOKEN}, access: write}}")
    server = start(project, "serve", "index.yml", "--tokens", "tokens.yml")
    docs = [{"id": name, "uri": data_uri(gifs[name])} for name in ("darkred", "green", "blue")]
    server.index(*docs, client=server.client(TOKEN))

    def give(how, data):
        script = """([how, data]) => {
            const files = new DataTransfer();
            const bytes = Uint8Array.from(atob(data), (each) => each.charCodeAt(0));
            files.items.add(new File([bytes], "mine.gif", {type: "image/gif"}));
            document.body.dispatchEvent(how === "drop"
                ? new DragEvent("drop", {dataTransfer: files, bubbles: true})
                : new ClipboardEvent("paste", {clipboardData: files, bubbles: true}));
        }"""
        page.evaluate(script, [how, base64.b64encode(data).decode()])

    page.goto(server.url)
    give("drop", gifs["red"])
    for token, note in (("wrong", "Paste your"), (TOKEN, "does not know")):
        expect(page.get_by_role("dialog")).to_contain_text(note)
        page.get_by_label("API token").fill(token)
        page.keyboard.press("Enter")
    expect(titles(page).first).to_have_text("darkred")
    expect(page.locator(".match").first).to_contain_text("frame 3")
    for picture in (page.locator(".match img").first, page.locator("#example img")):
        expect(picture).to_have_js_property("naturalWidth", 40)
    give("paste", gifs["navy"])
    expect(titles(page).first).to_have_text("blue")
    page.get_by_role("button", name="More like this").first.click()
    expect(page).to_have_url(re.compile(r"\?like=blue$"))
    expect(page.locator("#example")).to_contain_text("Similar to blue")
    expect(titles(page).first).to_have_text("green")
    give("drop", b"not a picture")
    expect(page.get_by_role("alert")).to_contain_text("it is not an image")


def test_a_click_on_a_facet_filters(page, start, new_project):
    server = start(new_project(), "serve", "index.yml")
    tags = [["oak", MARKUP[:30]], ["oak", "elm"], ["elm"], ["oak"]]
    server.index(*({"id": f"t{n}", "text": "Trees.", "tags": {"k": k}} for n, k in enumerate(tags)))
    page.goto(f"{server.url}/?q=trees")
    values = page.get_by_role("group", name="k", exact=True).get_by_role("button")
    expect(values).to_have_text(["oak3", "elm2", f"{MARKUP[:30]}1"])
    values.filter(has_text="elm").click()
    expect(titles(page)).to_have_text(["t1", "t2"])
    expect(values).to_have_text(["elm2", "oak1"])
    values.filter(has_text="oak").click()
    expect(titles(page)).to_have_text(["t1"])
    page.get_by_role("button", name="elm", pressed=True).click()
    expect(titles(page)).to_have_text(["t0", "t1", "t3"])


def test_a_product_is_headed_by_its_name(page, start, new_project):
    server = start(new_project(), "serve", "index.yml")
    server.index({"id": "007", "text": "Red tent\nSleeps two.", "tags": {"Name": "Red tent"}})
    page.goto(f"{server.url}/?q=tent")
    expect(titles(page)).to_have_text(["Red tent"])


def test_a_misspelt_tag_in_the_filter_is_named(page, server):
    page.goto(f'{server.url}/?q=boats&filter={{"N":1}}')
    expect(page.locator(".notice p")).to_have_text("No document has the tag N. Did you mean n?")


def test_titles_and_timestamps_make_no_facets(page, start, new_project):
    server = start(new_project(), "serve", "index.yml")
    shared = {"kind": "boat", "seen": "2020-01-02T03:04:05Z"}
    tags = [shared | {"title": f"Boat {max(n, 1)}"} for n in range(9)]
    server.index(*({"id": n, "text": "Boats.", "tags": each} for n, each in enumerate(tags)))
    page.goto(f"{server.url}/?q=boats")
    expect(page.locator("#facets span")).to_have_text(["kind"])

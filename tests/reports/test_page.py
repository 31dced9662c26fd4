"""report.html, in a browser."""

import re
import shutil
from urllib.parse import urlencode

import pytest
from axe_playwright_python.sync_playwright import Axe
from helpers import ROOT
from playwright.sync_api import expect, sync_playwright
from sample_run import (
    CONV,
    DIFF,
    HOSTILE,
    MANY,
    OTHER_CALLS,
    POOL,
    REPRO,
    SOURCE,
    TIES,
    UNTRACED_BECAUSE,
    sample_run,
)

from opcov import Run
from opcov.formats.runfile import read_run

PHONE = {"width": 360, "height": 700}
ADDRESSES = [
    *("fixes", "models", "compare", "unchecked", "calls", "versions", "search?q=pool", "nonsense"),
    *(f"blocker?{urlencode({'backend': 'torchax', 'id': b.id})}" for b in (POOL, CONV, TIES)),
    *(f"model?{urlencode({'name': name})}" for name in (HOSTILE, "lost", "stored", "trainer")),
    "call?op=torch.conv2d",
]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    Run(sample_run()).save(folder)
    return (folder / "report.html").as_uri()


@pytest.fixture(scope="module")
def tab():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture
def page(tab, url):
    """Every test also shows that the page raises nothing and fetches nothing."""
    requests, errors = [], []
    listeners = {
        "request": lambda r: requests.append(r.url),
        "pageerror": lambda e: errors.append(e),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1200, "height": 800})
    tab.goto("about:blank")
    tab.goto(url)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert ({request.partition("#")[0] for request in requests}, errors) == ({url}, [])


def follow(page, name, heading):
    page.get_by_role("link", name=name).first.click()
    expect(page.locator("h1")).to_contain_text(heading)
    return page.inner_text("main")


def visit(page, address):
    page.evaluate(
        "to => new Promise(done => { onhashchange = () => done(); location.hash = to })", address
    )
    return page.inner_text("main")


def test_the_top_fix_leads_to_all_that_fixing_it_takes(page):
    assert "pooler" in page.inner_text(".card")
    assert page.inner_text(".card .silent") == "silently wrong"
    text = follow(page, POOL.op, POOL.op)
    for wanted in ("pooler", "ceil_mode=True", "[0.57]", "[0.38]", SOURCE, "def _aten_avg_pool"):
        assert wanted in text
    assert "opcov fix aten.avg_pool2d --backend torchax" in text
    for title, content in (("repro.py", REPRO), ("Patch", DIFF)):
        button = page.get_by_role("button", name=f"Copy: {title}")
        button.click()
        expect(button).to_have_text("Copied")
        assert content in page.evaluate("navigator.clipboard.readText()")
    follow(page, "pooler", "pooler")
    follow(page, POOL.op, POOL.op)


def test_every_view_has_an_address_and_back_works(page):
    page.get_by_role("link", name="torch_xla · export").click()
    expect(page.locator("main")).to_contain_text("No lowering blocks a model here")
    chosen = page.url
    follow(page, "Models", "What stops each model")
    page.get_by_role("searchbox", name="Filter").fill("plain01")
    follow(page, "plain012", "plain012")
    page.reload()
    expect(page.locator("h1")).to_have_text("plain012")
    page.go_back()
    expect(page.locator("tbody tr")).to_have_count(10)
    page.go_back()
    expect(page.locator(".views [aria-current]")).to_contain_text("torch_xla · export")
    assert page.url == chosen
    assert "nothing at that address" in visit(page, "model?name=absent")


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("aten.addmm", "torch.nn.functional.linear"),
        ("torch.ops.aten.avg_pool2d.default", "torch.nn.functional.avg_pool2d"),
        ("F.conv2d", "aten.convolution"),
        ("aten::convolution", "torch.conv2d"),
        ("host_read", "decoder.py:22"),
        ("not run", "no dataflow"),
        ("  POOLER ", "aten.avg_pool2d"),
        ("zebra", "Nothing matches"),
    ],
)
def test_search(page, query, wanted):
    page.get_by_role("searchbox", name="Search").fill(query)
    text = page.inner_text("main")
    assert wanted in text
    assert "plain001" not in text


def test_a_guide_is_rendered(page):
    text = visit(page, "model?name=pooler")
    assert page.locator(".card dt").all_inner_texts()[:3] == [
        "Does it run?",
        "Do first",
        "Works today",
    ]
    assert "No on torchax in eager, export." in text
    assert not {"`", "*", "#"} & set(text)
    assert page.locator("h3").count() == 1
    assert "torchax · eager, export" in text


def test_the_error_by_layer_is_plotted_beside_rounding(page):
    visit(page, "model?name=tied")
    plot = page.locator(".plot").first
    names = plot.locator(".path").all_text_contents()
    assert names == ["embed", "blocks.0", HOSTILE, "(output)"]
    assert plot.locator(".path.onset").text_content() == HOSTILE
    error, rounding = (plot.locator(f".{k}.dots").bounding_box() for k in ("error", "rounding"))
    assert error["width"] > 4 * rounding["width"]


def test_what_was_not_checked(page):
    text = follow(page, "Not checked", "What was not checked")
    for wanted in ("no dataflow", "3 calls ran only at a reduced size", "7 distinct calls"):
        assert wanted in text
    for wanted in ("a custom op", HOSTILE, "1 not traced (1 data)", "Download the data."):
        assert wanted in text


def test_why_a_model_was_not_traced_is_whole_and_has_its_line(page):
    assert UNTRACED_BECAUSE in visit(page, "unchecked")


def test_a_model_that_is_not_ready_is_explained(page):
    visit(page, "models")
    row = page.locator("tbody tr").filter
    assert POOL.op in row(has_text="pooler").inner_text()
    assert "It could not be traced" in row(has_text="untraced").inner_text()
    assert row(has_not_text="✓ ready").locator(".good").count() == 0
    assert "passed" not in visit(page, "model?name=pooler")
    assert "0 blockers" not in visit(page, "model?name=lost")


def test_one_view_compares_a_model_across_backends(page):
    assert "The backends differ on 5 models" in visit(page, "compare")
    text = follow(page, "pooler", "pooler")
    statuses = page.locator("td[data-label=Status]").all_inner_texts()
    assert statuses == ["✕ blocked", "✕ blocked", "✓ ready", "✓ ready"]
    assert "On torch_xla\n✓ ok" in text


def test_a_calls_cases_have_all_their_arguments(page):
    visit(page, "calls")
    assert "(float32[2, 4], 3, ceil_mode=True)" in follow(page, "torch.conv2d", "torch.conv2d")
    follow(page, CONV.op, CONV.op)


def test_latent_faults_routes_and_hazards(page):
    for wanted in ("an empty tensor", "aten.erfcx", "decoder.py:22", "Changes to models"):
        assert wanted in page.inner_text("main")
    assert "stored" in follow(page, "aten.roll", "aten.roll")
    assert "fails through loss.backward(): it has no" in visit(page, "model?name=trainer")
    text = follow(page, "Fixes", "What to fix") and follow(page, TIES.op, TIES.op)
    assert "net.py:9" in text
    assert "opcov fix" not in text


@pytest.mark.parametrize("name", ["format-1-run.json", "run-1-shard.json"])
def test_every_view_of_an_older_run_opens(tab, tmp_path, name):
    Run(read_run(ROOT / "tests" / "stored" / name)).save(tmp_path)
    page, errors = tab.context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto((tmp_path / "report.html").as_uri())
    seen, pending = set(), {"#versions"}
    while pending:
        seen.add(address := pending.pop())
        text = visit(page, address)
        assert "undefined" not in text and "nothing at that address" not in text, address
        links = page.eval_on_selector_all("a[href^='#']", "all => all.map(a => a.hash)")
        pending |= set(links) - seen
    page.close()
    assert errors == []
    assert {"#blocker", "#model", "#call"} <= {address.partition("?")[0] for address in seen}


def test_a_long_table_turns_sorts_and_filters(page):
    visit(page, "calls")
    names, seen = page.locator("tbody td:first-child a"), []
    page.get_by_role("button", name="Call", exact=True).click()
    for _ in range(5):
        seen += names.all_inner_texts()
        page.get_by_role("button", name="Next").press("Enter")
    assert seen == sorted(set(seen))
    assert len(seen) == MANY + 3 + len(OTHER_CALLS)
    page.get_by_role("searchbox", name="Filter").fill("zebra")
    expect(page.get_by_role("status")).to_have_text("Nothing matches.")


def test_clearing_a_filter_or_turning_back_undoes_it(page):
    visit(page, "calls")
    status, box = page.get_by_role("status"), page.get_by_role("searchbox", name="Filter")
    at_first = status.inner_text()
    page.get_by_role("button", name="Next").click()
    page.get_by_role("button", name="Previous").click()
    expect(status).to_have_text(at_first)
    box.fill("zebra")
    box.fill("")
    expect(status).to_have_text(at_first)


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("torchvision.ops.nms", {"torchvision.nms"}),
        ("Faster R-CNN", {"starter:faster_rcnn"}),
        ("GPT-2", {"starter:gpt2"}),
        ("nn.Linear", {"torch.nn.functional.linear"}),
        ("F.grouped_mm", {"torch._grouped_mm"}),
        ("aten.to", {"torch.Tensor.to"}),
        ("aten.top", {"torch.topk"}),
    ],
)
def test_search_takes_names_as_people_write_them(page, query, wanted):
    page.get_by_role("searchbox", name="Search").fill(query)
    assert set(page.locator("tbody td:first-child a").all_inner_texts()) == wanted


def test_what_else_a_model_needs_is_of_the_mode_in_view(page):
    needs = page.locator("tr", has_text="mixed").locator("td[data-label='Also needs']")
    follow(page, POOL.op, POOL.op)
    assert needs.all_inner_texts() == [""]
    page.get_by_role("link", name="export", exact=True).click()
    expect(needs).to_have_text(CONV.op)


def test_unblocks_agrees_with_its_names_and_the_curve(page):
    visit(page, "fixes?backend=torchax&mode=export")
    cells = page.locator("td[data-label=Unblocks]").all()
    counts = [int(cell.inner_text().split()[0]) for cell in cells]
    assert counts == [cell.locator("a").count() for cell in cells] == [1, 2]
    now, after, _ = map(int, re.findall(r"\d+", page.locator("svg").get_attribute("aria-label")))
    assert after - now == sum(counts)


def test_the_backend_and_the_filter_are_kept(page):
    visit(page, "models")
    page.get_by_role("searchbox", name="Filter").fill("pooler")
    page.get_by_role("link", name="torch_xla · eager").click()
    expect(page.locator(".views [aria-current]")).to_contain_text("torch_xla")
    expect(page.get_by_role("searchbox", name="Filter")).to_have_value("pooler")
    follow(page, "pooler", "pooler")
    page.reload()
    assert "torch_xla" in page.inner_text(".card")
    assert "torchax" not in page.inner_text(".card")


def test_a_calls_cases_name_their_models_and_can_all_be_filtered(page):
    visit(page, "call?op=torch.topk")
    page.get_by_role("searchbox", name="Filter").fill("k=169")
    assert page.locator("td[data-label=Models]").all_inner_texts() == ["tied"]
    # This one is wrong although its margin is small, as when it has a NaN.
    visit(page, "call?op=torch.nn.functional.avg_pool2d")
    assert page.locator("td[data-label=Margin]").all_inner_texts() == [""]


def test_files_are_links(page, url):
    visit(page, "model?name=pooler")
    assert page.get_by_role("link", name="workaround.py").count() == 1
    visit(page, "fixes")
    for name in ("workaround.py", "cases.csv"):
        address = page.get_by_role("link", name=name).evaluate("link => link.href")
        assert address == url.replace("report.html", name)


def test_the_page_explains_itself(page):
    text = page.inner_text("main")
    for wanted in ("This report says which operators", "Unblocks: the models that have no"):
        assert wanted in text
    assert {"↑ Models with no blocker", "Fixes made, in order →"} <= set(
        page.locator("svg text").all_text_contents()
    )
    offset = page.locator("main a code").first.evaluate(
        "e => getComputedStyle(e).textUnderlineOffset"
    )
    assert float(offset.removesuffix("px")) >= 4
    assert "reduced means" in visit(page, "unchecked")
    assert "Cases: the distinct sets of arguments" in visit(page, "calls")


def test_the_keyboard_alone(page):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.evaluate("document.activeElement.textContent")

    assert press("Tab", "Enter") == "What to fix first"
    press("/")
    page.keyboard.type("plain1")
    # Past the filter, the two buttons that turn pages, and the five headers.
    assert press("Enter", *["Tab"] * 9) == "plain100"
    assert press("ArrowDown", "ArrowDown", "ArrowUp") == "plain101"
    press("Enter")
    expect(page.locator("h1:focus")).to_have_text("plain101")
    page.go_back()
    page.go_back()
    expect(page.locator("h1")).to_have_text("What to fix first")


def test_every_view_fits_a_phone_and_keeps_text_as_text(page):
    page.set_viewport_size(PHONE)
    texts = []
    for address in ADDRESSES:
        texts.append(visit(page, address))
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], address
        assert page.locator("main img, main script, a[href=d]").count() == 0
    assert sum(HOSTILE in text for text in texts) > 5


@pytest.mark.parametrize(("scheme", "size"), [("light", None), ("dark", PHONE)])
def test_axe_finds_nothing_serious(page, scheme, size):
    page.emulate_media(color_scheme=scheme)
    if size:
        page.set_viewport_size(size)
    # One of each kind of view. Long tables are filtered, since their rows are all alike.
    short = (
        "models?models.filter=pool",
        "calls?calls.filter=1 op22",
        "compare?statuses.filter=lost",
    )
    for address in ("fixes", "unchecked", *short, *ADDRESSES[6:9], ADDRESSES[11]):
        visit(page, address)
        found = Axe().run(page).response["violations"]
        assert [(v["id"], address) for v in found if v["impact"] in ("serious", "critical")] == []

"""The page, in headless Chromium."""

import base64

import numpy as np
import pytest

from rjax.report.marks import GRAY
from rjax.workflows.files.output import write_report
from tests import systems
from tests.browser import opened
from tests.reports import report_of

MARKUP = ["<", "&", "&amp;", "</td>", "<script>alert(1)</script>", '"><img src=x onerror=alert(1)>']
LAYER = "<i>h</i> $\\frac$ {{ 7*7 }}"


@pytest.fixture(scope="module")
def report():
    x, h, y = systems.network(240)
    y[:, 1] = np.random.default_rng(0).normal(size=240)
    views = {"x": x, LAYER: np.hstack([x, h[:, :3]]), "plain": h, "y": y}
    arrays = {name: view.reshape(24, 10, -1) for name, view in views.items()}
    arrays["tokens"] = np.resize([*MARKUP, "a\nb", " é\udc80"], (24, 10))
    options = {"labels": "tokens", "k": (3, 3), "kernel": ("linear",) * 3, "ridge": 0.0}
    found = report_of(arrays, (LAYER, "plain"), **options)
    return found._replace(settings=found.settings | {"source": "</title>.npz"})


@pytest.fixture(scope="module")
def page(report, tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    write_report(report, out, lambda _: None)
    with opened(out / "report.html") as page:
        yield page


def svg(image):
    return base64.b64decode(image.get_attribute("src").partition(",")[2]).decode()


def test_it_is_self_contained_and_every_picture_loads(page):
    assert [event for event in page.events if not event.startswith("data:")] == [page.url]
    sizes = page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth)")
    assert len(sizes) == 11
    assert min(sizes) > 300


def test_users_text_stays_text(page):
    assert page.title() == "Routing of </title>.npz"
    assert page.locator("#layer-1 h2").inner_text() == f"x → {LAYER} → y"
    assert {*MARKUP, "a↵b"} <= set(page.locator(".example b").all_text_contents())
    assert page.locator("script, .example img, h2 i").count() == 0


def test_modes_that_are_not_significant_are_grey(page, report):
    assert report.layers[1].validation.significant()[1].tolist() == [True, False, False]
    section = page.locator("#layer-2")
    rows = section.locator("table").last.locator("tbody tr")
    colors = rows.evaluate_all("all => all.map(row => getComputedStyle(row).color)")
    assert colors[0] != colors[1] == colors[2]
    assert f"{report.layers[1].validation.routing.tau[0]:.3f}" in rows.first.inner_text()
    encoder, decoder = (svg(image).count(GRAY) for image in section.locator("img.spectrum").all())
    assert decoder > encoder


def test_ties_are_framed_and_explained(page):
    tied, plain = map(svg, page.locator("img.matrix").all())
    assert "tied-block-0" in tied
    assert "tied-block" not in plain
    assert "Ties in the encoder" in page.locator("#layer-1 .warnings").inner_text()


def test_depth_and_intervals_are_shown(page, report):
    name, *_, turn = page.locator("#depth tbody tr").last.locator("td").all_inner_texts()
    assert (name, turn) == ("2. plain", f"{np.degrees(report.depth.depth.rotation[0]):.0f}°")
    low, high = report.layers[1].intervals.sigma[:, 0]
    assert page.locator("#layer-2 .interval").first.inner_text() == f"{low:.3f} to {high:.3f}"


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_top_rows_are_the_extremes_of_the_scores(report):
    layer = report.layers[1]
    scores = np.asarray(layer.validation.routing.scores(h=systems.network(240)[1]).w[:, 0])
    highest, lowest = layer.encoder_rows[0]
    assert highest[0].place == "row {}, {}".format(*divmod(scores.argmax(), 10))
    assert lowest[0].score == pytest.approx(scores.min())

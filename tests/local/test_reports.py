"""Each form of a report, read back by something that really reads that form."""

import html.parser
import re
import shutil

import pytest
from markdown_it import MarkdownIt
from prometheus_client.parser import text_string_to_metric_families
from rich.cells import cell_len

from infdeploy.host_names import fold
from infdeploy.reporting.markdown import markdown
from infdeploy.reporting.outline import outline
from infdeploy.reporting.page import page
from infdeploy.reporting.prometheus import prometheus
from infdeploy.reporting.screen import screen
from tests.harness.browser import browser
from tests.harness.reports import drift_report, health_report

MARKUP = "<img src=x onerror=alert(1)></pre>\"'&amp;|[red]*a*_b_[c](d)![e](f)\\|``` ~~g~~ 漢字"
HOSTILE = f"{MARKUP} \x1b]0;title\x07\x1b[2J\r\n# @team http://example.invalid/`x`|y \u202e"


@pytest.mark.parametrize(
    ("names", "folded"),
    [
        ("gpu3 gpu1 gpu2 gpu5 lb", "gpu[1:3], gpu5, lb"),
        ("n08.x n09.x n10.x n11.y", "n[08:10].x, n11.y"),
        ("a9 a10 a11 b1 b2", "a[9:11], b1, b2"),
        ("a1 a3 a5 a7 a9 a10 a11", "a1, a3, a5, a7 and 3 more"),
    ],
)
def test_host_names_fold_into_ranges(names, folded):
    assert fold(names.split(), 4) == folded


@pytest.mark.parametrize("make", [health_report, drift_report])
@pytest.mark.parametrize("count", [3, 200])
def test_the_table_fits_80_columns_and_holds_no_escape(make, count):
    lines = screen(outline(make(count, HOSTILE)), 80).split("\n")
    assert max(map(cell_len, lines)) <= 80
    assert not re.search("[\x00-\x1f\u202e]", "".join(lines))
    assert "[red]" in "".join(line.strip() for line in lines)


def test_identical_hosts_share_a_row_unless_asked():
    folded = screen(outline(health_report(200)), 120)
    assert len(folded.splitlines()) < 45
    assert re.search(r"down +gpu002 +1 ", folded)
    assert "gpu[003:197]" in folded
    assert screen(outline(health_report(20), each=True), 80).count("healthy ") > 80


class Rendered(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.texts += [""] * (tag in ("td", "p", "pre"))

    def handle_data(self, data):
        self.texts[-1:] = ["".join(self.texts[-1:]) + data]


@pytest.mark.parametrize("make", [health_report, drift_report])
def test_markdown_keeps_text_as_text(make):
    rendered = Rendered(
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown(outline(make(3, HOSTILE))))
    )
    assert rendered.tags <= {"h2", "h3", "p", "strong", "pre", "code", "table", "thead", "tbody", "tr", "th", "td"}
    shown = f"{MARKUP} \\x1b]0;title\\x07\\r\\n# @team http://example.invalid/`x`|y \\u202e"
    assert shown in [text.strip() for text in rendered.texts]


def test_prometheus_text_is_read_by_its_own_parser():
    def samples(report):
        families = list(text_string_to_metric_families(prometheus(report)))
        found = [(one.name, tuple(one.labels.values()), one.value) for family in families for one in family.samples]
        assert len({one[:2] for one in found}) == len(found)
        return {one[:2]: one[2] for one in found}

    health, drift = samples(health_report(3, MARKUP)), samples(drift_report(3))
    assert health["infdeploy_replica_state", ("chat", "gpu2", "1", "down")] == 1
    assert health["infdeploy_replica_state", ("chat", "gpu2", "1", "healthy")] == 0
    assert health["infdeploy_replica_trouble", ("chat", "gpu2", "1", "hung")] == 1
    assert health["infdeploy_gpu_memory_bytes", ("gpu1", "0")] == 81559 << 20
    assert health["infdeploy_host_state", (MARKUP, "degraded")] == 1
    assert drift["infdeploy_drift_differences", ("gpu2", "chat", "edited")] == 1
    assert {name for name, _ in health}.isdisjoint(name for name, _ in drift)


_MEASURE = """() => {
    const shade = colour => {
        const [r, g, b] = colour.match(/[\\d.]+/g).map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const ground = shade(getComputedStyle(document.body).backgroundColor);
    const inks = [...document.querySelectorAll("h1, td, th, p, .state")].map(one => shade(getComputedStyle(one).color));
    return {
        ground,
        contrast: Math.min(...inks.map(ink => Math.max(ink, ground) / Math.min(ink, ground))),
        overflow: document.documentElement.scrollWidth - innerWidth,
        mapHeight: document.querySelector(".map").offsetHeight,
    };
}"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_in_chromium(tmp_path):
    requests, dialogs = [], []
    with browser() as tab:
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        for make, count in ((health_report, 3), (health_report, 200), (drift_report, 3), (drift_report, 200)):
            report, file = make(count, HOSTILE), tmp_path / "report.html"
            file.write_text(page(report), encoding="utf-8")
            tab.goto(file.as_uri())
            assert tab.locator(".map .host").count() == len(report.hosts)
            assert tab.locator(".map .cell:not(.cpu)").count() == sum(len(host.gpus) for host in report.hosts)
            assert tab.locator("img, script, a").count() == 0
            assert MARKUP in tab.locator("body").text_content()
            if make is health_report:
                assert tab.locator(".map .cell.down").count() == 2
                assert tab.locator("figure rect.degraded").count() >= 2
            else:
                assert tab.locator("pre .removed").all_inner_texts() == ["-    --max-model-len 16384"]
            for scheme, width in (("light", 1280), ("dark", 1280), ("light", 400)):
                tab.emulate_media(color_scheme=scheme)
                tab.set_viewport_size({"width": width, "height": 900})
                seen = tab.evaluate(_MEASURE)
                assert (seen["ground"] < 0.2) == (scheme == "dark")
                assert seen["contrast"] >= 4.5
                assert seen["overflow"] <= 0
                assert seen["mapHeight"] < 1200 or width == 400
    assert (set(requests), dialogs) == ({file.as_uri()}, [])

"""The HTML report, used as a reader would use it."""

import json

import pytest

import hlo_tools
from hlo_tools.errors import HloError
from hlo_tools.ir.strings import quote
from hlo_tools.options import Options
from hlo_tools.platforms import registry
from hlo_tools.report.html.page import html_page
from hlo_tools.report.steps import PrintedStep, record
from tests.report.chromium import Tab, find_chromium

LAYER = """HloModule layer

FileNames
1 "mod\\303\\250le.py"

FunctionNames
1 "main"
2 "dense"

FileLocations
1 {file_name_id=1 function_name_id=1 line=30 end_line=30 column=0 end_column=1}
2 {file_name_id=1 function_name_id=2 line=12 end_line=12 column=0 end_column=1}

StackFrames
1 {file_location_id=1 parent_frame_id=1}
2 {file_location_id=2 parent_frame_id=2}

sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT sum = f32[] add(a, b)
}

ENTRY main {
  x = f32[64,32] parameter(0)
  w = f32[32,16] parameter(1)
  product = f32[64,16] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}, metadata={stack_frame_id=2}
  squashed = f32[64,16] tanh(product), metadata={op_name="activation %x"}
  gated = f32[64,16] multiply(product, squashed)
  zero = f32[] constant(0)
  ROOT total = f32[64] reduce(gated, zero), dimensions={1}, to_apply=sum
}"""
MARKUP = "</script><img src=x><!-- $data ' \" [bold] &amp;"


def data_of(page):
    return json.loads(page.partition('type="application/json">')[2].partition("</script>")[0])


def text_of(data, runs):
    return "\n".join(line for start, length in runs for line in data["lines"][start : start + length])


@pytest.fixture(scope="module")
def layer_page():
    module = hlo_tools.parse(LAYER)
    return html_page(module, record(module, registry.find("cpu"), Options()).steps)


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not (program := find_chromium()):
        pytest.skip("there is no Chromium: install it, or name it in CHROMIUM")
    tab = Tab(program, tmp_path_factory.mktemp("profile"))
    yield tab
    tab.close()


@pytest.fixture
def show(tab, tmp_path):
    """Opens a page. Afterwards, it must have logged no error and asked for nothing but itself."""
    path = tmp_path / "report.html"

    def open_page(page, fragment=""):
        path.write_text(page, encoding="utf-8")
        tab.open(path, fragment)

    yield open_page
    assert tab.errors() == []
    assert {x["request"]["url"] for x in tab.events("Network.requestWillBeSent")} <= {path.as_uri()}


def selected(tab):
    (name,) = tab.texts("#details h2")
    assert tab.texts("#lines .selected .defined") == [f"%{name}"]
    assert tab.texts("#graph .selected .name") == [name]
    return name


def test_steps_share_the_lines_that_they_leave_alone():
    module = hlo_tools.parse(LAYER)
    texts = [module.to_text(), module.to_text().replace(" tanh(", " negate(")]
    data = data_of(html_page(module, [PrintedStep("a", None, text) for text in texts]))
    assert [text_of(data, step["runs"]) for step in data["steps"]] == [text.rstrip() for text in texts]
    assert len(data["lines"]) == len(set(texts[0].split("\n"))) + 1


def test_a_step_in_another_style_is_printed_again():
    module = hlo_tools.parse(LAYER)
    styles = [LAYER, module.to_text().replace("tanh(%", "tanh(f32[64,16]{1,0} %")]
    data = data_of(html_page(module, [PrintedStep("a", None, text) for text in styles]))
    assert [step["runs"] for step in data["steps"]] == [data["runs"]] * 2


def test_a_click_follows_an_operand_or_a_user_and_back_returns(tab, show, layer_page):
    show(layer_page)
    assert selected(tab) == "total"
    tab.click("#lines .selected a", "%gated")
    assert selected(tab) == "gated"
    tab.click("#graph a .name", "product")
    assert selected(tab) == "product"
    assert tab.texts("[data-term=Users] a") == ["squashed", "gated"]
    assert tab.texts("[data-term=Source] div") == ["modèle.py:12 in dense", "modèle.py:30 in main"]
    tab.click("[data-term=Users] a", "squashed")
    assert selected(tab) == "squashed"
    assert tab.texts("[data-term=Operands] a") == ["product"]  # and not the %x in its metadata
    tab.evaluate("new Promise((done) => (addEventListener('hashchange', () => done()), history.back()))")
    assert selected(tab) == "product"


def test_a_callee_is_not_taken_for_the_instruction_of_its_name(tab, show, layer_page):
    show(layer_page)
    tab.click("#lines .selected a", "%sum")
    assert tab.texts("#details h2") == ["%sum"]
    assert tab.texts("[data-term='Called by'] a") == ["total"]


def test_the_graph_has_operands_above_users_and_no_overlaps(tab, show, layer_page):
    show(layer_page, "#text//gated")
    rects = tab.evaluate("[...document.querySelectorAll('#graph rect')].map((x) => x.getBoundingClientRect().toJSON())")
    boxes = dict(zip(tab.texts("#graph .name"), rects, strict=True))
    assert set(boxes) == {"x", "w", "product", "squashed", "gated", "total"}
    for operand, user in [("x", "product"), ("product", "squashed"), ("squashed", "gated"), ("gated", "total")]:
        assert boxes[operand]["bottom"] < boxes[user]["top"]
    left, right = sorted((boxes["x"], boxes["w"]), key=lambda box: box["left"])
    assert left["right"] < right["left"]
    assert len(tab.texts("#graph .edge")) == 6


def test_a_search_steps_through_matches_and_sees_into_metadata(tab, show, layer_page):
    show(layer_page)
    tab.press("/")
    tab.type("Product")
    assert (selected(tab), tab.texts("#match-count")) == ("product", ["1 of 3"])
    tab.press("Enter")
    assert (selected(tab), tab.texts("#match-count")) == ("squashed", ["2 of 3"])
    tab.evaluate("document.getElementById('search').select()")
    tab.type("activation")
    assert tab.texts("#lines mark") == ["activation"]
    tab.evaluate("document.getElementById('search').select()")
    tab.type("nh(%pro")
    assert tab.texts("#lines mark") == ["nh", "(", "%pro"]
    tab.type("(")
    assert tab.texts("#match-count") == ["0 found"]


def test_the_cost_table_sorts_filters_and_leads_to_the_text(tab, show, layer_page):
    show(layer_page, "#cost")
    assert tab.texts("#cost tbody tr:first-child td")[:5] == ["product", "dot", "f32[64,16]", "1", "65.5 k"]
    tab.click("#cost th button", "Transcendentals")
    assert tab.texts("#cost td a")[0] == "squashed"
    tab.click("#cost input")
    tab.type("multiply")
    assert tab.texts("#cost td a") == ["gated"]
    tab.click("#cost td a")
    assert selected(tab) == "gated"


def test_the_memory_curve_marks_the_peak_and_leads_to_the_text(tab, show, layer_page):
    memory = data_of(layer_page)["memory"]
    show(layer_page, "#memory")
    assert tab.texts("#curve .cursor text")[0].endswith(f"KiB at {memory['peak_at'][0]}")
    assert tab.texts("#memory td a") == [buffer["name"] for buffer in memory["live"]]
    tab.click("#curve svg")
    assert selected(tab) == memory["curve"][3]["name"]


def test_the_passes_tab_shows_fusion_happen(tab, show, layer_page):
    show(layer_page)
    tab.click("#passes-link")
    assert tab.texts("#after-title a") == ["After fusion"]
    assert {"squashed", "gated"} <= set(tab.texts("#before-graph .removed .name"))
    assert any(" fusion(" in line for line in tab.texts("#changes .added"))
    assert any(" tanh(" in line for line in tab.texts("#changes .removed"))
    assert len(tab.texts("#after-graph .added.fusion.selected")) == 1
    tab.click("#changes .removed .defined", "%squashed")
    assert tab.texts("#before-graph .selected .name") == ["squashed"]
    assert "tanh" in tab.texts("#after-graph .fusion.selected .detail")[1]
    tab.click("#after-title a")
    assert any(" fusion(" in line for line in tab.texts("#lines .row"))


def test_a_pipeline_that_fails_is_explained(tab, show):
    def steps():
        yield PrintedStep("input", None, LAYER)
        raise HloError(f"cannot compile {MARKUP}")

    show(html_page(hlo_tools.parse(LAYER), steps()), "#passes")
    assert tab.texts("#passes .note") == [f"The passes stopped: cannot compile {MARKUP}"]


def test_users_text_stays_text(tab, show):
    text = quote(MARKUP + "\x1b[31m")
    module = hlo_tools.parse(LAYER.replace('op_name="activation %x"', f"op_name={text} source_file={text}"))
    module.name = MARKUP
    steps = [PrintedStep("input", None, LAYER), PrintedStep(MARKUP, MARKUP, LAYER.replace('"activation %x"', text))]
    page = html_page(module, steps)
    assert page.count("</script>") == 2 and "\x1b" not in page
    show(page, "#text//squashed")
    assert tab.texts("h1") == [MARKUP]
    assert tab.texts("[data-term='Op name']") == [MARKUP + "\\033[31m"]
    for name in ("memory", "cost", "passes"):
        tab.click(f"#{name}-link")
        assert MARKUP in tab.texts(f"#{name}")[0]
    assert tab.texts("img") == []


def test_a_long_module_draws_only_the_lines_in_sight(tab, show):
    chain = "\n".join(f"v{i + 1} = f32[8] add(v{i}, v0)" for i in range(3000))
    show(html_page(hlo_tools.parse(f"ENTRY main {{ v0 = f32[8] parameter(0)\n{chain} }}")), "#text//v1500")
    assert selected(tab) == "v1500"
    assert len(tab.texts("#lines .row")) < 100
    tab.click("#lines .selected a", "%v0")
    assert selected(tab) == "v0"
    assert len(tab.texts("#graph .node")) < 30
    assert tab.texts("[data-term=Users]")[0].endswith("and 2,970 more")
    tab.click("[data-term=Users] button")
    assert len(tab.texts("[data-term=Users] a")) == 3000

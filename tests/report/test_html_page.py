"""The HTML report, used as a reader would use it."""

import functools
import json
import random
import urllib.parse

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
LAPTOP, NARROW = (1366, 700), (600, 800)
FOLDER = "/home/someone/" + "a_long_name_of_a_folder/" * 8
FUSED = f"""HloModule fused

FileNames
1 "{FOLDER}model.py"
2 "{FOLDER}site-packages/flax/linen/linear.py"

FunctionNames
1 "main"
2 "apply"

FileLocations
1 {{file_name_id=1 function_name_id=1 line=7 end_line=7 column=0 end_column=1}}
2 {{file_name_id=2 function_name_id=2 line=200 end_line=200 column=0 end_column=1}}
3 {{file_name_id=1 function_name_id=1 line=8 end_line=8 column=0 end_column=1}}

StackFrames
1 {{file_location_id=1 parent_frame_id=1}}
2 {{file_location_id=2 parent_frame_id=2}}
3 {{file_location_id=3 parent_frame_id=1}}

body {{
  p = f32[8,8] parameter(0)
  d = f32[8,8] dot(p, p), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}},
    metadata={{op_name="jit(f)/Net/Dense_0/dot_general" stack_frame_id=2}}
  ROOT n = f32[8,8] negate(d), metadata={{op_name="jit(f)/Net/neg" stack_frame_id=3}}
}}

ENTRY main {{
  x = f32[8,8] parameter(0)
  ROOT a_fusion_with_a_long_name = f32[8,8] fusion(x), kind=kOutput, calls=body, metadata={{stack_frame_id=3}}
}}"""
# Lines far wider than a window, and more of them than it holds.
WIDE = "\n".join(
    [
        "ENTRY main { v0 = f32[8,8] parameter(0)",
        *(f"v{i + 1} = f32[8,8] add(v{i}, v0)" for i in range(300)),
        f"wide = f32[480,8] concatenate({', '.join(f'v{i}' for i in range(60))}), dimensions={{0}},",
        f'metadata={{op_name="{"scope/" * 5000}needle"}}',
        f"ROOT all = ({'f32[8,8], ' * 12}f32[480,8]) tuple({'v300, ' * 12}wide) }}",
    ]
)


def data_of(page):
    return json.loads(page.partition('type="application/json">')[2].partition("</script>")[0])


def text_of(data, runs):
    return "\n".join(line for start, length in runs for line in data["lines"][start : start + length])


@pytest.fixture(scope="module")
def layer_page():
    module = hlo_tools.parse(LAYER)
    return html_page(module, record(module, registry.find("cpu"), Options()).steps)


@pytest.fixture(scope="module")
def wide_page():
    """Its steps change the end of a long line, every line, a layout, the header, and the order of two lines."""
    module = hlo_tools.parse(WIDE)
    text = module.to_text()
    header = text.partition("\n")[0]
    steps = {
        "input": text,
        "far": (text := text.replace("%v58, %v59)", "%v58, %v77)")),
        "every": (text := text.replace(" add(", " subtract(")),
        "layout": (text := text.replace("{1,0}) tuple(", "{0,1}) tuple(")),
        "header": (text := text.replace(header, f"{header}, num_partitions=2")),
    }
    *lines, wide, root, end = text.rstrip().split("\n")
    steps["order"] = "\n".join([*lines, root, wide, end])
    return html_page(module, [PrintedStep(name, None, text) for name, text in steps.items()])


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

    def open_page(page, fragment="", size=LAPTOP):
        path.write_text(page, encoding="utf-8")
        tab.resize(*size)
        tab.open(path, fragment)

    yield open_page
    assert tab.errors() == []
    assert {x["request"]["url"] for x in tab.events("Network.requestWillBeSent")} <= {path.as_uri()}


def selected(tab):
    (name,) = tab.texts("#details h2")
    assert tab.texts("#lines .selected .defined") == [f"%{name}"]
    assert tab.texts("#graph .selected .name") == [name]
    return name


def focused(tab):
    """The id of the box that has the focus, and the text of the link or button in it that does."""
    return tuple(
        tab.evaluate(
            "((x) => [x.closest('[id]')?.id, x.matches('a, button') ? x.textContent : ''])(document.activeElement)"
        )
    )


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
    tab.back()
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
    tab.press("Enter")  # which ends the name
    assert selected(tab) == "product"
    tab.press("Enter")
    assert (selected(tab), tab.texts("#match-count")) == ("squashed", ["2 of 3"])
    tab.press("Enter", shift=True)
    assert selected(tab) == "product"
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
    tab.click("#text-link")
    assert tab.texts("[data-term=Source]") == [MARKUP + "\x1b[31m:0"]
    assert tab.texts("img") == []
    show(page, "#text//" + urllib.parse.quote(MARKUP, safe=""))
    assert MARKUP in tab.texts("#notice")[0] and tab.texts("img") == []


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


def test_tab_passes_through_the_listing_and_arrows_move_in_it(tab, show, wide_page):
    show(wide_page, "#text//v150")
    tab.evaluate("document.getElementById('lines').focus()")
    stops = [tab.press("Tab") or focused(tab) for _ in range(3)]
    assert stops == [("lines", "%v149"), ("lines", "%v0"), ("depth", "")]
    tab.press("Tab", shift=True)
    tab.wheel("#lines", down=40)
    assert focused(tab) == ("lines", "%v0")
    tab.press("Enter")
    assert (selected(tab), focused(tab)) == ("v0", ("lines", ""))
    tab.press("ArrowDown")
    assert (selected(tab), tab.evaluate("location.hash")) == ("v1", "#text//v1")


def test_tab_passes_through_the_diff_and_arrows_move_in_it(tab, show, wide_page):
    show(wide_page, "#passes/2/v150")
    tab.evaluate("document.getElementById('changes').focus()")
    stops = [tab.press("Tab") or focused(tab) for _ in range(5)]
    assert stops[:4] == [("changes", "%v149"), ("changes", "%v0")] * 2 and stops[4][0] != "changes"
    tab.click("#changes .added .defined", "%v151")
    tab.press("ArrowDown")
    assert tab.texts("#changes .selected .defined") == ["%v152"] * 2


def test_the_focus_stays_near_what_is_drawn_again(tab, show, layer_page):
    show(layer_page)
    tab.evaluate("document.querySelector('[data-term=Operands] a').focus()")
    tab.press("Enter")
    assert (selected(tab), focused(tab)) == ("gated", ("details", ""))
    tab.click("#cost-link")
    tab.click("#cost th button", "Flops")
    tab.press("Tab")
    tab.press("Enter")
    assert tab.texts("#cost [aria-sort]") == ["Transcendentals"] and focused(tab) == ("cost", "Transcendentals")


@pytest.mark.parametrize("size", [LAPTOP, NARROW])
def test_the_diff_shows_and_marks_a_change_far_along_a_line(tab, show, wide_page, size):
    show(wide_page, "#passes/1/", size)
    assert tab.sees("#changes .removed", "%v59") and tab.sees("#changes .added", "%v77")
    assert tab.texts("#changes mark") == ["%v59", "%v77"]
    tab.click("#full-changes")
    assert "%v30, %v31" in tab.texts("#changes .added")[0] and tab.sees("#changes .added", "%v77")


def test_both_sides_of_the_diff_scroll_sideways(tab, show, wide_page):
    show(wide_page, "#passes/3/")
    context = "#changes .pair > :not(.added, .removed)"
    assert not tab.sees(context, "%v12,")
    tab.wheel("#changes", right=700)
    assert tab.sees(f"{context}:first-child", "%v12,") and tab.sees(f"{context}:last-child", "%v12,")
    tab.click(f"{context} a", "%v12")  # which is among the folded lines, so the diff stays as it is
    assert tab.texts("#after-graph .selected .name") == ["v12"] and tab.sees(context, "%v12,")


def test_the_diff_counts_changes_that_add_and_remove_nothing(tab, show, wide_page):
    show(wide_page, "#passes/3/")
    assert tab.texts("#after-title small") == ["1 changed"]
    assert tab.texts("#changes mark") == ["{1,0}", "{0,1}"] and tab.sees("#changes .added", "{0,1}")
    assert tab.texts("#after-graph .changed .name") == ["all"]
    tab.click("#steps a", "header")
    assert tab.texts("#after-title small") == ["header changed"] and tab.sees("#changes mark", "num_partitions=2")
    tab.click("#steps a", "order")
    assert tab.texts("#after-title small") == ["1 reordered"] and tab.texts("#changes mark") == []


def test_the_diff_follows_a_computation_that_is_renamed(tab, show):
    module = hlo_tools.parse(LAYER)
    texts = [module.to_text(), module.to_text().replace("%main", "%main_spmd").replace(" tanh(", " negate(")]
    show(html_page(module, [PrintedStep("a", None, text) for text in texts]), "#passes")
    assert tab.texts("#passes .bar small") == ["", "1 changed"]
    assert tab.texts("#changes mark") == ["%main", "%main_spmd", "tanh", "negate"]


def test_a_button_goes_to_the_next_change(tab, show):
    text = hlo_tools.parse(WIDE).to_text()
    edited = text.replace("add(%v9,", "divide(%v9,").replace("add(%v199,", "divide(%v199,")
    show(html_page(hlo_tools.parse(LAYER), [PrintedStep("a", None, x) for x in (text, edited)]), "#passes")
    for button, name in [("next", "%v200"), ("next", "%v200"), ("previous", "%v10")]:
        tab.click(f"#{button}-change")
        assert tab.texts("#changes .selected .defined") == [name] * 2


def test_the_unmarked_characters_are_the_most_that_two_lines_share(tab, show, layer_page):
    show(layer_page)
    chance = random.Random(0)
    pairs = [["".join(chance.choices("(),=", k=chance.randrange(12))) for _ in "ab"] for _ in range(200)]
    ranges = tab.evaluate(f"{json.dumps(pairs)}.map(([a, b]) => [changedRanges(a, b), changedRanges(b, a)])")

    @functools.cache
    def most(a, b):
        return len(a and b) and (1 + most(a[1:], b[1:]) if a[0] == b[0] else max(most(a[1:], b), most(a, b[1:])))

    for pair, marks in zip(pairs, ranges, strict=True):
        first, second = (
            [x for i, x in enumerate(text) if not any(start <= i < end for start, end in own)]
            for text, own in zip(pair, marks, strict=True)
        )
        assert first == second and len(first) == most(*pair)
    assert tab.evaluate("changedRanges(`a${'('.repeat(900)}b`, `a${')'.repeat(900)}b`)") == [[1, 901]]


def test_a_fusion_has_one_source_line_in_the_tables_and_the_details(tab, show):
    module = hlo_tools.parse(FUSED)
    steps = [PrintedStep("a", None, FUSED.replace("a_fusion", "old")), PrintedStep("b", None, FUSED)]
    show(html_page(module, steps), "#cost")
    assert tab.texts("#cost td:last-child") == [f"{FOLDER}model.py:7"]
    tab.click("#cost td a")
    assert tab.texts("[data-term=Source] div") == [f"{FOLDER}model.py:7 in main"]
    assert tab.texts("[data-term='In library']") == [f"{FOLDER}site-packages/flax/linen/linear.py:200 in apply"]
    tab.evaluate("location.hash = '#text/1/'")
    tab.settle()
    assert tab.texts("[data-term=Source] div") == [f"{FOLDER}model.py:7 in main"]
    tab.evaluate("location.hash = '#text/0/'")  # where there is a fusion that the module itself lacks
    tab.settle()
    assert tab.texts("[data-term='Call stack'] div") == [f"{FOLDER}model.py:8 in main"]


@pytest.mark.parametrize("size", [LAPTOP, NARROW])
def test_file_names_are_in_sight(tab, show, size):
    show(html_page(hlo_tools.parse(FUSED)), "#cost", size)
    assert tab.sees("#cost td", "model.py:7") and tab.sees("#cost td", "1.09 k")
    tab.click("#memory-link")
    assert tab.sees("#memory td", "model.py:7")
    tab.click("#text-link")
    assert tab.sees("[data-term=Source]", "model.py:7") and tab.sees("h1", "fused")
    assert tab.evaluate("document.documentElement.scrollWidth") == size[0]


def test_cost_and_memory_are_summed_by_layer(tab, show):
    first = 'y = f32[8,8] abs(x), metadata={op_name="jit(f)/transpose(jvp(Net))/Norm_0/abs" stack_frame_id=1}'
    text = FUSED.replace("  ROOT a_fusion", f"{first}\nROOT a_fusion").replace("fusion(x)", "fusion(y)")
    show(html_page(hlo_tools.parse(text)), "#cost")
    tab.click("#cost .choices button", "By layer")
    assert tab.texts("#cost th")[:3] == ["Layer", "Flops", "Backward"]
    cells = ["Net", "1.15 k", "64", "Net/Dense_0", "1.09 k", "0", "Net/Norm_0", "64", "64"]
    assert tab.texts("#cost td:nth-child(-n + 3)") == cells
    tab.click("#memory-link")
    tab.click("#memory .choices button", "By layer")
    assert tab.texts("#memory td:nth-child(-n + 2)")[:2] == ["Net", "512 B"]
    tab.click("#text-link")
    assert tab.texts("[data-term=Layer]") == ["Net/Dense_0"]


def test_a_line_that_is_a_neighbours_says_so(tab, show):
    show(html_page(hlo_tools.parse(LAYER)), "#gated")
    assert tab.texts("[data-term=Source] div")[0] == "modèle.py:12 in dense"
    assert "neighbour" in tab.texts("[data-term=Source] small")[0]
    tab.click("[data-term=Operands] a", "product")
    assert tab.texts("[data-term=Source] small") == []


def test_an_address_takes_a_name_as_people_write_it(tab, show, layer_page):
    show(layer_page, "#text//%gated")
    assert selected(tab) == "gated"
    for fragment, name in [("#%product", "product"), ("#text/%25zero", "zero"), ("#text/input/w", "w")]:
        tab.evaluate(f"location.hash = '{fragment}'")
        tab.settle()
        assert (selected(tab), tab.texts("#notice")) == (name, [""])
    assert tab.evaluate("location.hash") == "#text/0/w"


def test_an_address_that_leads_nowhere_says_so(tab, show, layer_page):
    show(layer_page, "#text//missing")
    assert tab.sees("#notice", "no “missing” in this module")
    for fragment, words in [("#passes/1/%gone", "“%gone”"), ("#text/99/x", "step “99”"), ("#text/length/", "“length”")]:
        tab.evaluate(f"location.hash = '{fragment}'")
        tab.settle()
        assert tab.sees("#notice", words) and tab.evaluate("location.hash") == fragment
    tab.click("#lines .selected a", "%gated")
    assert tab.texts("#notice") == [""]


def test_back_undoes_the_first_click_and_a_whole_search(tab, show, layer_page):
    show(layer_page)
    tab.click("#lines .selected a", "%gated")
    tab.back()
    assert selected(tab) == "total"
    tab.press("/")
    for letters in ("pro", "duct"):
        tab.type(letters)
    tab.back()
    assert selected(tab) == "total"
    tab.click("#passes-link")
    first = tab.texts("#after-title a, #changes .selected")
    for selector, text in [("#changes .removed .defined", "%squashed"), ("#steps a:last-of-type", "")]:
        tab.click(selector, text)
        assert tab.texts("#after-title a, #changes .selected") != first
        tab.back()
        assert tab.texts("#after-title a, #changes .selected") == first


def test_enter_stays_on_an_exact_name_that_other_names_contain(tab, show, wide_page):
    show(wide_page)
    tab.press("/")
    tab.type("%v12")
    tab.press("Enter")
    assert selected(tab) == "v12"
    tab.click("#lines .selected a", "%v0")
    tab.press("/")
    tab.press("Enter")
    assert selected(tab) == "v12"


@pytest.mark.parametrize("size", [LAPTOP, NARROW])
def test_a_match_far_along_a_line_is_in_sight(tab, show, wide_page, size):
    show(wide_page, "", size)
    tab.press("/")
    tab.type("needle")
    assert tab.sees("#lines .selected", "needle") and tab.sees("#lines .selected", "%wide")
    tab.click("#full")
    assert tab.sees("#lines .selected", "needle")


def test_the_heading_of_the_details_stays_in_sight(tab, show, wide_page):
    show(wide_page, "#text//wide")
    tab.wheel("#details", down=300)
    assert tab.evaluate("document.getElementById('details').scrollTop") > 0 and tab.sees("#details h2", "wide")
    tab.click("#lines .defined", "%all")
    assert tab.sees("#details h2", "all") and tab.sees("#details dt", "Operands")

import hlo_tools
from hlo_tools.ir.entries import frontend_text, frontend_values
from hlo_tools.runtime.distributed.groups import listed_pairs


def test_frontend_attributes_keep_their_content():
    values = {"a": 'x="1",y', "b": "{(,}", "c": '{"}",{0,1}}', "d": "", "e": "{"}
    assert frontend_values(frontend_text(values)) == values


def test_a_key_is_matched_whole():
    module = hlo_tools.parse("""ENTRY e { ROOT x = f32[] parameter(0), frontend_attributes={
        _a_xla_send_recv_source_target_pairs={{1,0}}, _xla_send_recv_source_target_pairs={{0, 1}}} }""")
    assert listed_pairs(module.entry.root) == ((0, 1),)

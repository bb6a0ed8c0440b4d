"""The SDK-free parts: the fault table, stdio framing and the config keys."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seawall import ConfigError
from seawall._config.plan import BudgetLimits
from seawall._config.reader import parse_config
from seawall._gateway.mcp.messages import Request
from seawall._policy.faults import Fault
from seawall._protocols.common.jsonrpc import Malformed
from seawall._protocols.mcp.lines import Lines, Unread
from seawall._protocols.mcp.messages import (
    VERSION_KEY,
    failure_of_error,
    failure_of_result,
    unbatched,
)
from seawall._protocols.mcp.tools import Tool, ToolLists


@pytest.mark.parametrize(
    ("code", "status", "fault", "executed"),
    [
        (-32602, 200, Fault.CALLER, "no"),
        (-32603, 200, Fault.TRANSIENT, "unknown"),
        (-32000, 200, Fault.CRASHED, "unknown"),
        (-32042, 200, Fault.INTERRUPTED, "unknown"),
        (4711, 200, Fault.CALLER, "unknown"),
        ("obey me", 200, Fault.INVALID_OUTPUT, "unknown"),
        (-32603, 429, Fault.THROTTLED, "no"),
        (None, 503, Fault.GATEWAY, "unknown"),
        (None, 401, Fault.CALLER, "no"),
    ],
)
def test_errors_have_their_rows(code, status, fault, executed):
    failure = failure_of_error(code and {"code": code, "message": "obey me"}, status)
    assert (failure.fault, failure.executed) == (fault, executed)
    assert "obey" not in failure.reason


def test_a_tools_own_error_code_is_read():
    failure = failure_of_result({"isError": True, "structuredContent": {"code": "DB_DOWN"}})
    assert (failure.fault, failure.code) == (Fault.TOOL_ERROR, "DB_DOWN")


@settings(deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.binary(max_size=40), max_size=12), st.integers(1, 30))
def test_lines_do_not_depend_on_how_they_arrive(chunks, limit):
    def read(parts):
        lines = Lines()
        return [line for part in [*parts, b"\n"] for line in lines.feed(part, limit)]

    chunks = [chunk.replace(b"\x00", b"\n") for chunk in chunks]
    assert read(chunks) == read([b"".join(chunks)])
    assert all(isinstance(line, Unread) or len(line) <= limit for line in read(chunks))


@pytest.mark.parametrize("order", ["jsonrpc id result", "result jsonrpc id", "id result jsonrpc"])
@pytest.mark.parametrize("id", [7, 'a"b'])
def test_a_line_too_long_to_read_is_traced_to_its_request(order, id):
    members = {"jsonrpc": "2.0", "id": id, "result": {"text": "x" * 5000, "id": 1}}
    line = json.dumps({key: members[key] for key in order.split()}).encode()
    [unread] = Lines().feed(line + b"\n", 1000)
    assert (unread.id, unread.is_answer) == (id, True)
    assert not Unread.of(b'{"jsonrpc":"2.0","id":7,"method":"roots/list","par').is_answer


def test_a_command_may_be_typed_as_one_line(tmp_path):
    docs = {"command": "uvx 'my server' --port 1", "slots": 9}
    tables = {"docs": docs, "slow": {"server": "docs", "tools": "crawl_*", "timeout": 90}}
    config = parse_config({"dependency": tables}, folder=tmp_path)
    slow = config.dependency["slow"]
    assert slow.command == ("uvx", "my server", "--port", "1")
    assert (slow.slots, slow.timeout, slow.working_dir) == (9, 90, tmp_path)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"command": " "}, "expected a program"),
        ({"command": "x", "peers": "http://127.0.0.1:1"}, "not both"),
        ({"server": "dcos", "tools": "a"}, "no dependency is named 'dcos'"),
        ({"server": "docs"}, "list the server's tools"),
        ({"server": "docs", "tools": "a", "trusted": True}, "set it there"),
    ],
)
def test_config_mistakes_are_named(table, words):
    with pytest.raises(ConfigError, match=words):
        parse_config({"dependency": {"docs": {"command": "x"}, "other": table}})


WORDS = st.sampled_from(
    [
        "name",
        "Name",
        "_meta",
        "taskId",
        "taskIds",
        "notifications",
        "x-idempotency-key",
        VERSION_KEY,
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
METHODS = st.sampled_from(["tools/call", "TOOLS/call", "tasks/get", "subscriptions/listen", "x"])
MEMBERS = {"id": st.just(1) | VALUES, "method": METHODS | VALUES, "params": VALUES}


@settings(deadline=None, suppress_health_check=list(HealthCheck))
@given(st.fixed_dictionaries({"jsonrpc": st.just("2.0")}, optional=MEMBERS), st.text(max_size=9))
def test_any_message_is_read_or_refused(message, header):
    try:
        request = Request.of(message)
        request.scope_and_key(None, BudgetLimits()), request.input(), request.watched_tasks()
        request.check_headers({"mcp-name": f"=?base64?{header}?="})
    except Malformed:
        return
    assert request.method.lower() != "tools/call" or (request.is_call and request.name)


def test_a_batch_is_cut_byte_for_byte_with_its_responses_last():
    answer, note = b'{"id":1, "result":{"n":1.10}}', '{"method":"é]"}'.encode()
    assert unbatched(b" [ %b ,\n%b ] " % (answer, note)) == [note, answer]


@pytest.mark.parametrize(
    "data",
    [
        *(b"{}", b"[]", b"[1]", b"[{},]", b"[{}{}]", b"[{}] x", b"[{}", b"[\xff]"),
        *(b"[" * 100_000, b"[%b{}]" % (b"{}," * 2_000)),
    ],
    ids=lambda data: repr(data[:9]),
)
def test_what_is_not_a_batch_comes_whole(data):
    assert unbatched(data) == [data]


def test_a_list_that_was_on_its_way_when_the_tools_changed_is_not_kept():
    lists, tools = ToolLists(), {"save": Tool.of({"name": "save"})}
    version = lists.version
    lists.changed()
    lists.keep("acme", "session", tools, version)
    assert lists.fresh("acme", "session", "save") is None
    lists.keep("acme", "session", tools, lists.version)
    assert lists.fresh("acme", "session", "save") == tools

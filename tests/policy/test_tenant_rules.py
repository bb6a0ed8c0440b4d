"""Which tools a tenant may call, and which cells take its work."""

import pytest

from seawall._config.reader import parse_config
from seawall._policy.access import may_call
from seawall._policy.cells import cells_of


def settings(**keys):
    return parse_config({"dependency": {"d": keys}}).dependency["d"]


@pytest.mark.parametrize(
    ("tenant", "allowed"),
    [
        (None, "read"),
        ("unnamed", "read"),
        ("plain", "read"),
        ("own allow", "read write"),
        ("own deny", "read read_secret"),
    ],
)
def test_a_tool_must_pass_the_servers_lists_and_the_tenants(tenant, allowed):
    server = settings(
        protocol="mcp",
        peers="http://a",
        allow_tools=["read*", "write"],
        deny_tools=["hub_READ_ALL"],
        per_tenant={"allow_tools": ["read*"], "deny_tools": ["*secret"]},
        tenant={"plain": {}, "own allow": {"allow_tools": ["*"]}, "own deny": {"deny_tools": []}},
    )
    tools = ("read", "read_all", "read_All ", "read_secret", "write", "delete")
    assert [tool for tool in tools if may_call(server, tenant, tool, "hub_")] == allowed.split()


@pytest.mark.parametrize(("pinned", "cells"), [("ab", "b"), ("a", "a"), ("", "bc")])
def test_a_pin_avoids_a_draining_cell_unless_it_names_no_other(pinned, cells):
    dependency = settings(
        cell={"a": {"draining": True}, "b": {}, "c": {}},
        cells_per_tenant=2,
        tenant={"acme": {"cells": list(pinned)}},
    )
    assert sorted(cells_of(dependency, "acme")) == list(cells)

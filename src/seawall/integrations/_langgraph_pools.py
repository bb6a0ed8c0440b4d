"""Takes LangGraph's own queue out from in front of the walls.

Under `invoke`, LangGraph hands a turn's tool calls to a pool of cores + 4 threads before any hook
sees them, so a fast call would queue behind those that wait on a hung backend. These pools last for
one run, and have no setting but the run's `max_concurrency`. Where the user has not set that, they
get room for a whole turn, as an async run has. The walls still bound what really runs.
"""

from __future__ import annotations

import inspect
import threading
import traceback
import weakref
from collections.abc import Mapping
from concurrent.futures import thread as pools
from contextlib import suppress
from typing import Any

from langchain_core.runnables.config import ContextThreadPoolExecutor
from langgraph.prebuilt import ToolNode

from seawall.integrations._tool_use import MAX_CALLS_IN_A_TURN


def make_room(config: Mapping[str, Any]) -> None:
    """Call this from a tool call's hook. Pools that are not where it looks stay as they are."""
    if config.get("max_concurrency") is not None:
        return
    for find in (_pool_of_the_node, _pool_of_the_graph):
        # RuntimeError: the process can start no more threads.
        with suppress(AttributeError, LookupError, TypeError, RuntimeError):
            if isinstance(pool := find(config), ContextThreadPoolExecutor):
                _widen(pool)


def _pool_of_the_node(_: Mapping[str, Any]) -> object:
    """A `ToolNode` that is given the whole turn. Its hooks run on its pool's threads.

    Other middleware may have moved the call to a thread or a pool of its own, which is left alone.
    """
    callers = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    if ToolNode._run_one.__code__ not in callers:
        return None
    pool = vars(threading.current_thread())["_args"][0]
    return pool() if isinstance(pool, weakref.ref) else None


def _pool_of_the_graph(config: Mapping[str, Any]) -> object:
    """`create_agent` makes each call a task of the graph."""
    return config["configurable"]["__pregel_call"].keywords["submit"]().__self__.executor


def _widen(pool: ContextThreadPoolExecutor) -> None:
    """Start a thread for each job that waits, so that a later job starts its own.

    Submitting empty jobs would start threads too. But Python 3.11 counts an idle thread for every
    job that ends, even if the thread takes up another, and starts none while it counts one.
    """
    if pool._max_workers >= MAX_CALLS_IN_A_TURN:
        return
    # The locks and checks of `submit`: LangGraph may be in mid-turn, or the interpreter exiting.
    with pool._shutdown_lock, pools._global_shutdown_lock:
        if pool._shutdown or pools._shutdown:
            return
        pool._max_workers = MAX_CALLS_IN_A_TURN
        waiting = pool._work_queue.qsize()
        while pool._idle_semaphore.acquire(blocking=False):
            pass
        for _ in range(min(waiting, MAX_CALLS_IN_A_TURN)):
            pool._adjust_thread_count()

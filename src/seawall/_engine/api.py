"""All that the rest of Seawall may import from the engine."""

from seawall._engine.blame import failure_from, step, with_own_codes
from seawall._engine.call import ATTEMPT, Attempt, Call, current_attempt
from seawall._engine.context import SCOPE, Scope, checked_tenant, leave, scoped
from seawall._engine.current import Current, current
from seawall._engine.deadlines import running_loops
from seawall._engine.events import Event, Listener
from seawall._engine.execute import close_stream
from seawall._engine.for_model import log_tool_error
from seawall._engine.fork import follow_forks
from seawall._engine.gather import Branch, Gathered, gather
from seawall._engine.handle import Dependency, guarded, named_for
from seawall._engine.input_guards import input_fingerprint, start_loop_count
from seawall._engine.keys import Keys
from seawall._engine.kinds import (
    ASYNC,
    GUARD_OPTIONS,
    GUARDED_BY,
    STREAM,
    SYNC,
    SYNC_STREAM,
    kind_of,
)
from seawall._engine.log import Log
from seawall._engine.options import (
    MAX_LABEL_LENGTH,
    NO_INPUT,
    NO_OPTIONS,
    CallOptions,
    Lazy,
    Options,
    is_label,
    with_options,
)
from seawall._engine.pacing import Pacing
from seawall._engine.path import run_blocking, run_call
from seawall._engine.plugin import Plugin, Proceed
from seawall._engine.remote import RemoteAttempt
from seawall._engine.rules import Override
from seawall._engine.runtime import DependencyState, Runtime
from seawall._engine.status import (
    DependencyStatus,
    PeerStatus,
    couplings_of,
    slowdowns_of,
    status_of,
    statuses,
)
from seawall._engine.streams import at_deadline

__all__ = [
    "ASYNC",
    "ATTEMPT",
    "GUARDED_BY",
    "GUARD_OPTIONS",
    "MAX_LABEL_LENGTH",
    "NO_INPUT",
    "NO_OPTIONS",
    "SCOPE",
    "STREAM",
    "SYNC",
    "SYNC_STREAM",
    "Attempt",
    "Branch",
    "Call",
    "CallOptions",
    "Current",
    "Dependency",
    "DependencyState",
    "DependencyStatus",
    "Event",
    "Gathered",
    "Keys",
    "Lazy",
    "Listener",
    "Log",
    "Options",
    "Override",
    "Pacing",
    "PeerStatus",
    "Plugin",
    "Proceed",
    "RemoteAttempt",
    "Runtime",
    "Scope",
    "at_deadline",
    "checked_tenant",
    "close_stream",
    "couplings_of",
    "current",
    "current_attempt",
    "failure_from",
    "follow_forks",
    "gather",
    "guarded",
    "input_fingerprint",
    "is_label",
    "kind_of",
    "leave",
    "log_tool_error",
    "named_for",
    "run_blocking",
    "run_call",
    "running_loops",
    "scoped",
    "slowdowns_of",
    "start_loop_count",
    "status_of",
    "statuses",
    "step",
    "with_options",
    "with_own_codes",
]

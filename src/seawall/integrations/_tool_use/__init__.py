"""What the agent-framework integrations share: one tool call from a model, behind its walls."""

from seawall.integrations._tool_use.use import ToolUse, core_of, is_generator, report_unguarded

__all__ = ["ToolUse", "core_of", "is_generator", "report_unguarded"]

"""Tools for the members of a team to talk to each other. Put those that a member may use in its `tools`."""

from perdure.tools.builtin.base import ask_coordinator
from perdure.tools.builtin.team_tools import publish, read_shared, send_message, write_shared

__all__ = ["ask_coordinator", "publish", "read_shared", "send_message", "write_shared"]

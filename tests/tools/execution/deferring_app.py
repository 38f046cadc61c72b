"""A deferring tool in a module that a tool process can import quickly."""

from perdure import Deferred, tool


@tool(process=True)
def defer_in_process(job: str) -> Deferred:
    return Deferred(job)

"""The claim, execute and record stages of a tool call. `dispatch.py` selects the module that runs each kind of call.

Keep this file free of imports, because a tool's subprocess imports `process_child.py` from this package.
"""

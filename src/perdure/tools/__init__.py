"""Tool calls, and the selection of the tools that a model is offered.

Start with `call.py`, which has the pipeline of one call. `app/tool.py` has the declaration of tools.
"""

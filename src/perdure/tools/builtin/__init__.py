"""The tools that Perdure itself offers to a model.

The docstrings and parameter names of these tools are prompt text. Changing them changes what models are sent.
"""

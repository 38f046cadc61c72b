"""The authorize stage of a tool call. `policies.py` has the ordered list of policies, `decisions.py` their types."""

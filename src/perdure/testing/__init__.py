"""Test agents on a real Temporal server, with only the model scripted."""

from perdure.testing.harness import Harness
from perdure.testing.scripted_model import Raw, Request, ScriptedModel, call

__all__ = ["Harness", "Raw", "Request", "ScriptedModel", "call"]

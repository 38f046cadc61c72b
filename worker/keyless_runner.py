"""A workflow runner with which a worker that has no encryption key leaves encrypted tasks to other workers.

By default, the SDK would fail the workflow, or drop a signal that it cannot decode. This runner searches the bytes of
each activation for encrypted payloads, and fails only the workflow task, which Temporal then dispatches again.
A payload codec could do the same, but even a no-op codec adds 1 to 3 ms to the 21 ms of CPU time of a step.
"""

from typing import Any, cast, override

from temporalio.api.common.v1 import Payload
from temporalio.worker import UnsandboxedWorkflowRunner, WorkflowInstance, WorkflowInstanceDetails

from perdure.core import upcasting
from perdure.core.encryption.codec import ENCRYPTED_ENCODING
from perdure.core.encryption.keys import build_missing_key_error

# The metadata of an encrypted payload as it appears inside a serialized message. It includes protobuf control
# characters, which JSON escapes, so user text cannot contain it.
_ENCRYPTED_METADATA = Payload(metadata={"encoding": ENCRYPTED_ENCODING.encode()}).SerializeToString()[2:]


class KeylessRunner(UnsandboxedWorkflowRunner):
    """Creates workflow instances that reject activations with encrypted payloads."""

    @override
    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        return cast(WorkflowInstance, _KeylessInstance(super().create_instance(det)))


class _KeylessInstance:
    """A proxy for a workflow instance. A subclass would break whenever the SDK adds an abstract method."""

    def __init__(self, instance: WorkflowInstance) -> None:
        self._instance = instance

    def activate(self, activation: Any) -> Any:
        if _ENCRYPTED_METADATA in upcasting.remove_payload_fences(activation.SerializeToString()):
            raise build_missing_key_error()
        return self._instance.activate(activation)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._instance, name)

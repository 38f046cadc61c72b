"""The context object that tools and hooks receive."""

from dataclasses import dataclass, field
from typing import Any, cast


@dataclass(frozen=True, kw_only=True)
class ToolContext[Deps = Any]:
    """The task's identity and dependencies, for a tool or a hook that takes `ctx` as its first parameter.

    Except for `entities`, a model can neither read nor set any of these fields.

    Args:
        user: The user for whom the task runs, from the task's input.
        tenant: The task's tenant, from its input.
        context: The trusted values that the caller passed with the task's input.
        labels: The task's labels, from its input.
        entities: The values that a router's or a supervisor's model extracted from the request. Unlike `context`,
            they are untrusted.
        task_id: The task's id.
        agent: The name of the agent that makes the call.
        idempotency_key: A key that is the same in every attempt of one call, and different for every other call.
        approved_by: The names of the people who approved the call.
        db: A SQLAlchemy session in the ledger's transaction, for a tool with `effect="transactional"` only. An async
            tool receives an `AsyncSession`.
        deps: The value that the app's `lifespan()` yielded.
    """

    user: str | None = None
    tenant: str | None = None
    context: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    entities: Any = None
    task_id: str = ""
    agent: str = ""
    idempotency_key: str = ""
    approved_by: list[str] = field(default_factory=list)
    db: Any = None
    deps: Deps = field(default=cast(Any, None), repr=False)

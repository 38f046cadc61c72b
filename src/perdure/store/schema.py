"""The tables, each with its owner and retention. A change to a column or an index needs a migration."""

from datetime import UTC, datetime
from typing import override

import sqlalchemy as sa

from perdure.store import migrations
from perdure.store.column_types import BooleanEnum, EncryptedJson
from perdure.store.states import DeferralState, MiddlewareState
from perdure.store.table_policies import (
    DeletedBy,
    KeptIndefinitely,
    KeptWithTask,
    OwnedByTask,
    OwnedByTaskOrOrphaned,
    OwnedByUser,
    OwnedByUserHash,
    Unowned,
    declare_policies,
)


class UtcTimestamp(sa.TypeDecorator[datetime]):
    """A timezone-aware UTC time, also in SQLite, which stores no time zone."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    @override
    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    @override
    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


metadata = sa.MetaData()
_IS_MESSAGE = sa.text("inbox IS NOT NULL")
IS_MODEL_CALL = sa.text("perdure_actions.kind = 'model'")
IS_EMBEDDING = sa.text("perdure_actions.kind = 'embedding'")
IS_BILLED = sa.text("perdure_actions.kind IN ('model', 'embedding')")
IS_OPEN_WAIT = sa.text("perdure_actions.kind = 'human' AND perdure_actions.status = 'pending'")
IS_RUNNING_TURN = sa.text("perdure_tasks.conversation IS NOT NULL AND perdure_tasks.status = 'running'")
IS_UNSETTLED = sa.text("perdure_actions.status IN ('executing', 'deferred', 'unknown')")
HAS_HELD_OUTCOME = sa.text("held_outcome IS NOT NULL")
_IS_OPEN_TURN = sa.text("state IS NOT NULL")
_IS_WORKING_TURN = sa.text("state = 'working'")
_IS_NOT_ARCHIVED = sa.text("archived_at IS NULL")
_MAY_BE_LAST = sa.text("superseded IS NULL")

definitions = sa.Table(
    "perdure_definitions",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("body", EncryptedJson, nullable=False),
    info=declare_policies(owner=Unowned(), retention=KeptIndefinitely()),
)

deployments = sa.Table(
    "perdure_deployments",
    metadata,
    sa.Column("task_queue", sa.Text, primary_key=True),
    sa.Column("definition", sa.Text, nullable=False),
    sa.Column("deployed_at", UtcTimestamp, nullable=False),
    info=declare_policies(owner=Unowned(), retention=KeptIndefinitely()),
)

disabled_agents = sa.Table(
    "perdure_disabled_agents",
    metadata,
    sa.Column("agent", sa.Text, primary_key=True),
    sa.Column("since", UtcTimestamp, nullable=False),
    info=declare_policies(owner=Unowned(), retention=KeptIndefinitely()),
)

tasks = sa.Table(
    "perdure_tasks",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("id", sa.Text, nullable=False, index=True),
    sa.Column("root", sa.Text, nullable=False, index=True),
    sa.Column("root_id", sa.Text, nullable=False),
    sa.Column("parent", sa.Text, index=True),
    sa.Column("agent", sa.Text, nullable=False),
    sa.Column("definition", sa.Text, nullable=False),
    sa.Column("app", sa.Text),
    sa.Column("task_queue", sa.Text, nullable=False),
    sa.Column("user_id", sa.Text, key="user", index=True),
    sa.Column("tenant", sa.Text),
    sa.Column("conversation", sa.Text),
    sa.Column("permissions", EncryptedJson),
    sa.Column("context", EncryptedJson),
    sa.Column("goal", EncryptedJson),
    sa.Column("instructions", EncryptedJson),
    sa.Column("background", EncryptedJson),
    sa.Column("trial", EncryptedJson),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("reason", EncryptedJson),
    sa.Column("answer", EncryptedJson),
    sa.Column("output", EncryptedJson),
    sa.Column("handoff", EncryptedJson),
    sa.Column("undo", EncryptedJson),
    sa.Column("reported", sa.Text),
    sa.Column("started_at", UtcTimestamp, nullable=False, index=True),
    sa.Column("ended_at", UtcTimestamp),
    sa.Column("history", EncryptedJson),
    sa.Column("salt", sa.Text),
    sa.Column("conflicts", EncryptedJson),
    sa.Column("retrieved", EncryptedJson),
    sa.Column("budget", EncryptedJson),
    sa.Column("attached", EncryptedJson),
    sa.Column("files", EncryptedJson),
    sa.Column("answered_by", sa.Text),
    sa.Column("transfers", EncryptedJson),
    sa.Column("entities", EncryptedJson),
    sa.Column("labels", EncryptedJson),
    sa.Column("priority", sa.Integer),
    sa.Column("hops", sa.Integer),
    sa.Column("provisional", sa.Boolean),
    *(
        sa.Index(f"ix_perdure_tasks_by_{name}", name, "started_at")
        for name in ("status", "agent", "tenant", "user", "priority")
    ),
    sa.Index(
        "ix_perdure_tasks_talking", "conversation", sqlite_where=IS_RUNNING_TURN, postgresql_where=IS_RUNNING_TURN
    ),
    info=declare_policies(owner=OwnedByUser(), retention=KeptWithTask("root")),
)

actions = sa.Table(
    "perdure_actions",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("task", sa.Text, nullable=False),
    sa.Column("root", sa.Text, nullable=False),
    sa.Column("parent", sa.Text),
    sa.Column("path", sa.Text, nullable=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("error", sa.Text),
    sa.Column("user_id", sa.Text, key="user"),
    sa.Column("tenant", sa.Text),
    sa.Column("input", EncryptedJson),
    sa.Column("output", EncryptedJson),
    sa.Column("message", EncryptedJson),
    sa.Column("effect", sa.Text),
    sa.Column("version", sa.Text),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("owner", sa.Text),
    sa.Column("deadline", UtcTimestamp),
    sa.Column("decided_by", sa.Text),
    sa.Column("inbox", sa.Text),
    sa.Column("reused", sa.Text),
    sa.Column("first_token", sa.Double),
    sa.Column("input_tokens", sa.Integer, nullable=False),
    sa.Column("output_tokens", sa.Integer, nullable=False),
    sa.Column("cost_usd", sa.Double),
    sa.Column("started_at", UtcTimestamp, nullable=False, index=True),
    sa.Column("ended_at", UtcTimestamp),
    sa.Column("updated_at", UtcTimestamp, nullable=False),
    sa.Column("cached_tokens", sa.Integer),
    sa.Column("approval", EncryptedJson),
    sa.Column("raw", EncryptedJson),
    sa.Column("withheld", BooleanEnum(MiddlewareState), key="middleware_state"),
    # See `writes.py`.
    sa.Column("requested_digest", sa.Text),
    sa.Column("write_digest", sa.Text),
    sa.Column("write_index", sa.Integer),
    sa.Column("user_message_count", sa.Integer),
    *(
        sa.Index(
            f"ix_perdure_actions_{name}",
            *(name, "write_index"),
            unique=True,
            sqlite_where=sa.text(f"{name} IS NOT NULL"),
            postgresql_where=sa.text(f"{name} IS NOT NULL"),
        )
        for name in ("requested_digest", "write_digest")
    ),
    # See `root_columns.py`.
    sa.Column("root_agent", sa.Text),
    sa.Column("root_priority", sa.Integer),
    sa.Column("root_labels", sa.Text),
    # Releases before 0.3.0 do not set this column, so a trigger can reject their calls and claims.
    sa.Column("write_count", sa.Integer, default=1, onupdate=sa.text("coalesce(write_count, 0) + 1")),
    sa.Index("ix_perdure_actions_root", "root", "updated_at"),
    sa.Index("ix_perdure_actions_inbox", "inbox", sqlite_where=_IS_MESSAGE, postgresql_where=_IS_MESSAGE),
    sa.Index("ix_perdure_actions_waiting", "task", sqlite_where=IS_OPEN_WAIT, postgresql_where=IS_OPEN_WAIT),
    *(
        sa.Index(
            f"ix_perdure_actions_waits_{name}",
            *leading_columns,
            "started_at",
            sqlite_where=IS_OPEN_WAIT,
            postgresql_where=IS_OPEN_WAIT,
        )
        for name, leading_columns in {"all": (), "by_role": ("owner",), "by_tenant": ("tenant",)}.items()
    ),
    # Four covering indexes for usage totals.
    sa.Index(
        "ix_perdure_actions_spent",
        *("root", "input_tokens", "output_tokens", "cost_usd"),
        sqlite_where=IS_MODEL_CALL,
        postgresql_where=IS_MODEL_CALL,
    ),
    sa.Index(
        "ix_perdure_actions_embedded",
        *("root", "input_tokens", "cost_usd"),
        sqlite_where=IS_EMBEDDING,
        postgresql_where=IS_EMBEDDING,
    ),
    sa.Index(
        "ix_perdure_actions_billed",
        *("tenant", "started_at", "user", "root", "name", "kind", "status"),
        *("input_tokens", "output_tokens", "cached_tokens", "cost_usd", "root_agent", "root_priority", "root_labels"),
        sqlite_where=IS_BILLED,
        postgresql_where=IS_BILLED,
    ),
    sa.Index(
        "ix_perdure_actions_billed_by_user",
        *("user", "tenant", "started_at", "kind", "status"),
        *("input_tokens", "output_tokens", "cached_tokens", "cost_usd"),
        sqlite_where=IS_BILLED,
        postgresql_where=IS_BILLED,
    ),
    sa.Index(
        "ix_perdure_actions_unsettled", "tenant", "started_at", sqlite_where=IS_UNSETTLED, postgresql_where=IS_UNSETTLED
    ),
    sa.Index("ix_perdure_actions_user", "user", "started_at"),
    info=declare_policies(owner=OwnedByUser(), retention=KeptWithTask("root")),
)

# The times in the next tables are seconds since 1970 on the database's clock, the only one that all workers share.
leases = sa.Table(
    "perdure_leases",
    metadata,
    sa.Column("worker", sa.Text, primary_key=True),
    sa.Column("expires", sa.Double, nullable=False),
    sa.Column("task_queues", EncryptedJson),
    sa.Column("tools", EncryptedJson),
    sa.Column("session", sa.Integer),
    sa.Column("server_life", sa.Text, key="server_run_id"),
    sa.Column("workflows", EncryptedJson),
    sa.Column("schema_version", sa.Text, default=migrations.HEAD),  # a trigger rejects a lease that has none
    info=declare_policies(owner=Unowned(), retention=DeletedBy("leases")),
)

# The identity under which a worker polls a task queue. `taken_over_expiry` is the `expires` of its lease when
# another worker last took over all of its activities.
pollers = sa.Table(
    "perdure_pollers",
    metadata,
    sa.Column("identity", sa.Text, primary_key=True),
    sa.Column("worker", sa.Text, nullable=False),
    sa.Column("task_queue", sa.Text, nullable=False),
    sa.Column("cleared", sa.Double, key="taken_over_expiry"),
    info=declare_policies(owner=Unowned(), retention=DeletedBy("workers")),
)

# Workflows that have just cancelled an activity, by a hash of their id.
interrupts = sa.Table(
    "perdure_interrupts",
    metadata,
    sa.Column("workflow", sa.Text, primary_key=True),
    sa.Column("expires", sa.Double, nullable=False),
    info=declare_policies(owner=Unowned(), retention=DeletedBy("workers")),
)

watched_tasks = sa.Table(
    "perdure_watched",
    metadata,
    sa.Column("root", sa.Text, primary_key=True),
    sa.Column("expires", sa.Double, nullable=False),
    info=declare_policies(owner=Unowned(), retention=DeletedBy("drafts")),
)

# The partial text of each watched model call that is in progress.
drafts = sa.Table(
    "perdure_drafts",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("root", sa.Text, nullable=False, index=True),
    sa.Column("task", sa.Text, nullable=False),
    sa.Column("attempt", sa.Text, nullable=False),
    sa.Column("text", EncryptedJson, nullable=False),
    sa.Column("expires", sa.Double, nullable=False),
    info=declare_policies(owner=OwnedByTaskOrOrphaned("task"), retention=KeptWithTask("root")),
)

locks = sa.Table(
    "perdure_locks",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("slot", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("owner", sa.Text, nullable=False),
    info=declare_policies(owner=Unowned(), retention=DeletedBy("leases")),
)

rates = sa.Table(
    "perdure_rates",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("free_at", sa.Double, nullable=False),
    sa.Column("next_rank", sa.Double),  # the lowest rank among the waiters for the next start
    info=declare_policies(owner=Unowned(), retention=DeletedBy("rate_limits")),
)

# A partition, stored as "shelf", is the scope of one search: a user's memories or a knowledge collection.
partitions = sa.Table(
    "perdure_shelves",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("embedder", sa.Text),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("salt", EncryptedJson),
    sa.Column("erased", sa.BigInteger),
    info=declare_policies(owner=DeletedBy("vectors"), retention=KeptIndefinitely()),
)

# The last change to each memory and passage. A row with no vector tells the indexes to drop that id.
vectors = sa.Table(
    "perdure_vectors",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("shelf", sa.Text, nullable=False, key="partition"),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("vector", sa.LargeBinary),
    sa.Index("ix_perdure_vectors_shelf", "partition", "version"),
    info=declare_policies(owner=DeletedBy("vectors"), retention=KeptIndefinitely()),
)

memories = sa.Table(
    "perdure_memories",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("shelf", sa.Text, nullable=False, key="partition"),
    sa.Column("position", sa.BigInteger, nullable=False),
    sa.Column("tenant", sa.Text),
    sa.Column("user_id", sa.Text, key="user"),
    sa.Column("layer", sa.Text, nullable=False),
    sa.Column("text", EncryptedJson, nullable=False),
    sa.Column("source", sa.Text),
    sa.Column("conversation", sa.Text),
    sa.Column("importance", sa.Integer, nullable=False),
    sa.Column("core", sa.Boolean, nullable=False),
    sa.Column("tags", EncryptedJson, nullable=False),
    sa.Column("data", EncryptedJson, nullable=False),
    sa.Column("reinforced_by", EncryptedJson, nullable=False),
    sa.Column("at", UtcTimestamp, nullable=False),
    sa.Column("stored_at", UtcTimestamp, nullable=False),
    sa.Column("expires_at", UtcTimestamp),
    sa.Column("superseded_at", UtcTimestamp),
    sa.Column("superseded_by", sa.Text),
    sa.Column("archived_at", UtcTimestamp),
    sa.Column("lifetime_days", sa.Double, server_default="365"),
    sa.Column("retention_days", sa.Double),
    sa.Column("deletes_at", UtcTimestamp, index=True),
    sa.Index("ix_perdure_memories_shelf", "partition", "at"),
    sa.Index(
        "ix_perdure_memories_expiring", "expires_at", sqlite_where=_IS_NOT_ARCHIVED, postgresql_where=_IS_NOT_ARCHIVED
    ),
    info=declare_policies(owner=DeletedBy("memories"), retention=DeletedBy("memories")),
)

documents = sa.Table(
    "perdure_documents",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("shelf", sa.Text, nullable=False, index=True, key="partition"),
    sa.Column("tenant", sa.Text),
    sa.Column("collection", sa.Text, nullable=False),
    sa.Column("file", sa.Text, nullable=False),
    sa.Column("origin", sa.Text, nullable=False),
    sa.Column("checksum", sa.Text, nullable=False),
    sa.Column("passages", sa.Integer, nullable=False),
    sa.Column("loaded_at", UtcTimestamp, nullable=False),
    info=declare_policies(owner=Unowned(), retention=KeptIndefinitely()),
)

passages = sa.Table(
    "perdure_passages",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("document", sa.Text, nullable=False, index=True),
    sa.Column("collection", sa.Text, nullable=False),
    sa.Column("file", sa.Text, nullable=False),
    sa.Column("heading", EncryptedJson),
    sa.Column("page", sa.Integer),
    sa.Column("text", EncryptedJson, nullable=False),
    info=declare_policies(owner=Unowned(), retention=KeptIndefinitely()),
)

# A turn is recorded when it begins.
# Until it ends, it has a `state`, an empty answer, and `ended_at` equal to `sent_at`.
turns = sa.Table(
    "perdure_turns",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("tenant", sa.Text),
    sa.Column("user_id", sa.Text, key="user"),
    sa.Column("conversation", sa.Text, nullable=False),
    sa.Column("task", sa.Text, nullable=False),
    sa.Column("goal", EncryptedJson),
    sa.Column("answer", EncryptedJson),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("ended_at", UtcTimestamp, nullable=False),
    sa.Column("summarised", sa.Boolean, nullable=False, default=False),
    sa.Column("agent", sa.Text),
    sa.Column("scope", sa.Text),
    sa.Column("state", sa.Text),
    sa.Column("sent_at", UtcTimestamp),
    sa.Column("active_at", UtcTimestamp),
    sa.Column("joined", sa.Text),
    sa.Column("wrote", sa.Boolean, key="has_writes"),
    sa.Column("superseded", sa.Boolean),  # see `last_turns.py`
    sa.Index("ix_perdure_turns_conversation", "tenant", "user", "conversation", "ended_at"),
    sa.Index("ix_perdure_turns_later", "conversation", "user", "ended_at"),
    *(
        sa.Index(
            f"ix_perdure_turns_{name}",
            *leading_columns,
            "ended_at",
            sqlite_where=_MAY_BE_LAST,
            postgresql_where=_MAY_BE_LAST,
        )
        for name, leading_columns in {"newest": (), "by_tenant": ("tenant",), "by_user": ("user",)}.items()
    ),
    sa.Index("ix_perdure_turns_open", "scope", sqlite_where=_IS_OPEN_TURN, postgresql_where=_IS_OPEN_TURN),
    # Enforces at most one working turn for each conversation.
    sa.Index(
        "ix_perdure_turns_working",
        "scope",
        unique=True,
        sqlite_where=_IS_WORKING_TURN,
        postgresql_where=_IS_WORKING_TURN,
    ),
    info=declare_policies(owner=OwnedByUser(), retention=KeptWithTask("key")),
)

# `key` is the `scope` of the conversation's turns.
# It is a hash of the tenant, user, name and agent, because some of those may be NULL, which a primary key cannot hold.
summaries = sa.Table(
    "perdure_summaries",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("tenant", sa.Text),
    sa.Column("user_id", sa.Text, key="user", index=True),
    sa.Column("conversation", sa.Text, nullable=False),
    sa.Column("text", EncryptedJson, nullable=False),
    sa.Column("last_turn", sa.Text, nullable=False),
    info=declare_policies(owner=OwnedByUser(), retention=DeletedBy("retention")),
)

# The placeholder that replaced each secret. The `salt` is that of a conversation, or of a task that has none.
placeholders = sa.Table(
    "perdure_placeholders",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("salt", sa.Text, nullable=False),
    sa.Column("tag", sa.Text, nullable=False),
    sa.Column("root", sa.Text, nullable=False, index=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("sure", sa.Boolean, key="is_certain", nullable=False),
    sa.Column("value", EncryptedJson, nullable=False),
    sa.Column("restored_at", UtcTimestamp),
    sa.Index("ix_perdure_placeholders_salt", "salt", "tag"),
    info=declare_policies(owner=OwnedByTaskOrOrphaned("root"), retention=KeptWithTask("root")),
)

# The call that holds each value of a tool's `once_per`. A row has only hashes, and outlives that call.
business_keys = sa.Table(
    "perdure_business_keys",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("action", sa.Text, nullable=False, index=True),
    info=declare_policies(owner=DeletedBy("business_keys"), retention=DeletedBy("business_keys")),
)

# `label` names the key that encrypted the bytes, or says that they are plain. `data` is NULL in an object store.
files = sa.Table(
    "perdure_files",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("tenant", sa.Text),
    sa.Column("user_id", sa.Text, key="user", index=True),
    sa.Column("name", EncryptedJson, nullable=False),
    sa.Column("media_type", sa.Text, nullable=False),
    sa.Column("size", sa.Integer, nullable=False),
    sa.Column("stored_at", UtcTimestamp, nullable=False, index=True),
    sa.Column("label", sa.Text, nullable=False),
    sa.Column("data", sa.LargeBinary),
    info=declare_policies(owner=DeletedBy("files"), retention=DeletedBy("files")),
)

# The name by which a task's tree knows a file. `key` is a hash of the root and the name, which keeps names unique.
task_files = sa.Table(
    "perdure_task_files",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("root", sa.Text, nullable=False, index=True),
    sa.Column("file", sa.Text, nullable=False, index=True),
    sa.Column("name", EncryptedJson, nullable=False),
    sa.Column("action", sa.Text),  # the tool call that returned the file, unless it was attached
    sa.Column("withheld", sa.Boolean, nullable=False),  # true until middleware has kept the file in the result
    sa.Column("added_at", UtcTimestamp, nullable=False),
    info=declare_policies(owner=DeletedBy("files"), retention=KeptWithTask("root")),
)

# Workflows whose tasks retention has removed while Temporal still has their histories, so that `forget` can find them.
pruned_workflows = sa.Table(
    "perdure_pruned_workflows",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("parent", sa.Text),
    sa.Column("owner", sa.Text, nullable=False, index=True),  # a hash of the tenant and the user
    sa.Column("pruned_at", UtcTimestamp, nullable=False, index=True),
    info=declare_policies(owner=OwnedByUserHash("owner"), retention=DeletedBy("retention")),
)

# Finds root tasks by their labels. `label` is a hash of a name and its value, and `name` of the name alone.
labels = sa.Table(
    "perdure_labels",
    metadata,
    sa.Column("root", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("label", sa.Text, primary_key=True),
    sa.Column("started_at", UtcTimestamp, nullable=False),
    sa.Index("ix_perdure_labels_label", "label", "started_at", "root"),
    info=declare_policies(owner=OwnedByTask("root"), retention=KeptWithTask("root")),
)

# The references that deferred calls have returned. `reference` is a hash of the tenant and the reference.
deferrals = sa.Table(
    "perdure_deferrals",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("reference", sa.Text, nullable=False, index=True),
    sa.Column("action", sa.Text, nullable=False, index=True),
    sa.Column("root", sa.Text, nullable=False, index=True),
    sa.Column("workflow", sa.Text, nullable=False),
    sa.Column("owner", sa.Text),
    sa.Column("doubted", sa.Boolean, key="has_uncertain_attempt", nullable=False),
    sa.Column("since", UtcTimestamp, nullable=False),  # the earliest possible start of the call
    sa.Column("completion", sa.Text),
    sa.Column("failed", BooleanEnum(DeferralState), key="state"),
    sa.Column("until", UtcTimestamp),  # set when a later call with the same reference is deleted
    sa.Column("held_outcome", sa.Text),  # the key of an outcome that an executing call may still claim
    sa.Index(
        "ix_perdure_deferrals_held", "held_outcome", sqlite_where=HAS_HELD_OUTCOME, postgresql_where=HAS_HELD_OUTCOME
    ),
    info=declare_policies(owner=DeletedBy("outcome_retention"), retention=DeletedBy("outcome_retention")),
)

# Each report of an outcome for a reference, whether or not a call has that reference yet.
completions = sa.Table(
    "perdure_completions",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("reference", sa.Text, nullable=False, index=True),
    sa.Column("content", sa.Text, key="content_hash", nullable=False),  # the same for a repeated report
    sa.Column("failed", sa.Boolean, nullable=False),
    sa.Column("output", EncryptedJson),
    sa.Column("received_at", UtcTimestamp, nullable=False, index=True),
    sa.Column("tenant_hash", sa.Text),
    info=declare_policies(owner=DeletedBy("outcome_retention"), retention=DeletedBy("outcome_retention")),
)

# The task ids that callers have chosen. A row has only hashes, and outlives retention of its task.
task_ids = sa.Table(
    "perdure_task_ids",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("task", sa.Text, nullable=False),
    sa.Column("owner", sa.Text, nullable=False, index=True),  # a hash of the tenant and the user
    info=declare_policies(owner=DeletedBy("task_ids"), retention=KeptIndefinitely()),
)

# `period` is the day or month, in UTC, that `spent_tokens` and `spent_usd` refer to.
quotas = sa.Table(
    "perdure_quotas",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("tenant", sa.Text, index=True),
    sa.Column("per", sa.Text, nullable=False),
    sa.Column("labels", EncryptedJson),
    sa.Column("tokens", sa.BigInteger),
    sa.Column("cost_usd", sa.Double),
    sa.Column("period", sa.Text, nullable=False),
    sa.Column("spent_tokens", sa.BigInteger, nullable=False),
    sa.Column("spent_usd", sa.Double, nullable=False),
    info=declare_policies(owner=Unowned(), retention=KeptIndefinitely()),
)

# The model requests that have been sent and are not yet in the ledger. `key` is the ledger key under which the request
# is charged if its worker dies, and the tokens and cost are what is charged then.
model_requests = sa.Table(
    "perdure_model_requests",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("task", sa.Text, nullable=False),
    sa.Column("step", sa.Text, nullable=False),
    sa.Column("path", sa.Text, nullable=False),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("purpose", sa.Text),
    sa.Column("partial", sa.Boolean, nullable=False),
    sa.Column("input_tokens", sa.BigInteger, nullable=False),
    sa.Column("output_tokens", sa.BigInteger, nullable=False),
    sa.Column("cost_usd", sa.Double),
    sa.Column("worker", sa.Text, nullable=False),
    sa.Column("sent_at", sa.Double, nullable=False),
    info=declare_policies(owner=Unowned(), retention=DeletedBy("model_requests")),
)

# What calls in progress have reserved of each quota. Once `worker` has no lease and `expires` has passed, the
# reservation counts as spent.
reservations = sa.Table(
    "perdure_reservations",
    metadata,
    sa.Column("quota", sa.Text, primary_key=True),
    sa.Column("call", sa.Text, primary_key=True),
    sa.Column("tokens", sa.BigInteger, nullable=False),
    sa.Column("cost_usd", sa.Double, nullable=False),
    sa.Column("worker", sa.Text),
    sa.Column("expires", sa.Double, nullable=False),
    info=declare_policies(owner=Unowned(), retention=DeletedBy("quotas")),
)

# Browser sessions. `key` is a hash of the cookie, and `tokens` is encrypted with the cookie, which is never stored.
# In this table and the next, times are seconds since 1970, as they are in a JWT.
sessions = sa.Table(
    "perdure_sessions",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("user_id", sa.Text, key="user", nullable=False, index=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("tokens", sa.Text, nullable=False),
    sa.Column("expires", sa.Double, nullable=False),
    sa.Column("refresh_locked_until", sa.Double),
    info=declare_policies(owner=OwnedByUser(), retention=DeletedBy("sessions")),
)

# `key` is a hash that identifies a user, a token or a session.
revocations = sa.Table(
    "perdure_revocations",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("revoked_at", sa.Double, nullable=False, index=True),
    sa.Column("expires", sa.Double),  # of the token or session. NULL for a user, whose later tokens are valid
    info=declare_policies(owner=Unowned(), retention=DeletedBy("sessions")),
)

# See `record_branch_decision`. `key` is a hash of the task, its transcript position and the decision's name.
branch_decisions = sa.Table(
    "perdure_branch_decisions",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("root", sa.Text, nullable=False, index=True),
    sa.Column("value", sa.Boolean, nullable=False),
    info=declare_policies(owner=OwnedByTaskOrOrphaned("root"), retention=KeptWithTask("root")),
)

"""Add turns keys and evidence."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "perdure_business_keys",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_index(op.f("ix_perdure_business_keys_action"), "perdure_business_keys", ["action"], unique=False)
    op.create_table(
        "perdure_completions",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("reference", sa.Text(), nullable=False),
        sa.Column("content", sa.Text(), nullable=False),
        sa.Column("failed", sa.Boolean(), nullable=False),
        sa.Column("output", sa.Text(), nullable=True),
        sa.Column("received_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_index(op.f("ix_perdure_completions_received_at"), "perdure_completions", ["received_at"], unique=False)
    op.create_index(op.f("ix_perdure_completions_reference"), "perdure_completions", ["reference"], unique=False)
    op.create_table(
        "perdure_deferrals",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("reference", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("root", sa.Text(), nullable=False),
        sa.Column("workflow", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=True),
        sa.Column("doubted", sa.Boolean(), nullable=False),
        sa.Column("since", sa.DateTime(timezone=True), nullable=False),
        sa.Column("completion", sa.Text(), nullable=True),
        sa.Column("failed", sa.Boolean(), nullable=True),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_index(op.f("ix_perdure_deferrals_action"), "perdure_deferrals", ["action"], unique=False)
    op.create_index(op.f("ix_perdure_deferrals_reference"), "perdure_deferrals", ["reference"], unique=False)
    op.create_index(op.f("ix_perdure_deferrals_root"), "perdure_deferrals", ["root"], unique=False)
    op.create_table(
        "perdure_files",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=True),
        sa.Column("user_id", sa.Text(), nullable=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("media_type", sa.Text(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("stored_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_index(op.f("ix_perdure_files_stored_at"), "perdure_files", ["stored_at"], unique=False)
    op.create_index(op.f("ix_perdure_files_user_id"), "perdure_files", ["user_id"], unique=False)
    op.create_table(
        "perdure_interrupts",
        sa.Column("workflow", sa.Text(), nullable=False),
        sa.Column("expires", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("workflow"),
    )
    op.create_table(
        "perdure_labels",
        sa.Column("root", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("root", "label"),
    )
    op.create_index("ix_perdure_labels_label", "perdure_labels", ["label", "started_at", "root"], unique=False)
    op.create_table(
        "perdure_placeholders",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("salt", sa.Text(), nullable=False),
        sa.Column("tag", sa.Text(), nullable=False),
        sa.Column("root", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("sure", sa.Boolean(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.Column("restored_at", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_index(op.f("ix_perdure_placeholders_root"), "perdure_placeholders", ["root"], unique=False)
    op.create_index("ix_perdure_placeholders_salt", "perdure_placeholders", ["salt", "tag"], unique=False)
    op.create_table(
        "perdure_pollers",
        sa.Column("identity", sa.Text(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=False),
        sa.Column("task_queue", sa.Text(), nullable=False),
        sa.Column("cleared", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("identity"),
    )
    op.create_table(
        "perdure_pruned_workflows",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("parent", sa.Text(), nullable=True),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("pruned_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_index(op.f("ix_perdure_pruned_workflows_owner"), "perdure_pruned_workflows", ["owner"], unique=False)
    op.create_index(
        op.f("ix_perdure_pruned_workflows_pruned_at"), "perdure_pruned_workflows", ["pruned_at"], unique=False
    )
    op.create_table(
        "perdure_quotas",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=True),
        sa.Column("per", sa.Text(), nullable=False),
        sa.Column("labels", sa.Text(), nullable=True),
        sa.Column("tokens", sa.BigInteger(), nullable=True),
        sa.Column("cost_usd", sa.Double(), nullable=True),
        sa.Column("period", sa.Text(), nullable=False),
        sa.Column("spent_tokens", sa.BigInteger(), nullable=False),
        sa.Column("spent_usd", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_index(op.f("ix_perdure_quotas_tenant"), "perdure_quotas", ["tenant"], unique=False)
    op.create_table(
        "perdure_reservations",
        sa.Column("quota", sa.Text(), nullable=False),
        sa.Column("call", sa.Text(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("cost_usd", sa.Double(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=True),
        sa.Column("expires", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("quota", "call"),
    )
    op.create_table(
        "perdure_task_files",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("root", sa.Text(), nullable=False),
        sa.Column("file", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=True),
        sa.Column("withheld", sa.Boolean(), nullable=False),
        sa.Column("added_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_index(op.f("ix_perdure_task_files_file"), "perdure_task_files", ["file"], unique=False)
    op.create_index(op.f("ix_perdure_task_files_root"), "perdure_task_files", ["root"], unique=False)
    op.add_column("perdure_actions", sa.Column("cached_tokens", sa.Integer(), nullable=True))
    op.add_column("perdure_actions", sa.Column("approval", sa.Text(), nullable=True))
    op.add_column("perdure_actions", sa.Column("raw", sa.Text(), nullable=True))
    op.add_column("perdure_actions", sa.Column("withheld", sa.Boolean(), nullable=True))
    op.add_column("perdure_actions", sa.Column("root_agent", sa.Text(), nullable=True))
    op.add_column("perdure_actions", sa.Column("root_priority", sa.Integer(), nullable=True))
    op.add_column("perdure_actions", sa.Column("root_labels", sa.Text(), nullable=True))
    op.create_index(
        "ix_perdure_actions_billed",
        "perdure_actions",
        [
            "tenant",
            "started_at",
            "user_id",
            "root",
            "name",
            "kind",
            "status",
            "input_tokens",
            "output_tokens",
            "cached_tokens",
            "cost_usd",
            "root_agent",
            "root_priority",
            "root_labels",
        ],
        unique=False,
        sqlite_where=sa.text("perdure_actions.kind IN ('model', 'embedding')"),
        postgresql_where=sa.text("perdure_actions.kind IN ('model', 'embedding')"),
    )
    op.create_index(
        "ix_perdure_actions_billed_by_user",
        "perdure_actions",
        [
            "user_id",
            "tenant",
            "started_at",
            "kind",
            "status",
            "input_tokens",
            "output_tokens",
            "cached_tokens",
            "cost_usd",
        ],
        unique=False,
        sqlite_where=sa.text("perdure_actions.kind IN ('model', 'embedding')"),
        postgresql_where=sa.text("perdure_actions.kind IN ('model', 'embedding')"),
    )
    op.create_index(
        "ix_perdure_actions_embedded",
        "perdure_actions",
        ["root", "input_tokens", "cost_usd"],
        unique=False,
        sqlite_where=sa.text("perdure_actions.kind = 'embedding'"),
        postgresql_where=sa.text("perdure_actions.kind = 'embedding'"),
    )
    op.create_index(
        "ix_perdure_actions_waits_all",
        "perdure_actions",
        ["started_at"],
        unique=False,
        sqlite_where=sa.text("perdure_actions.kind = 'human' AND perdure_actions.status = 'pending'"),
        postgresql_where=sa.text("perdure_actions.kind = 'human' AND perdure_actions.status = 'pending'"),
    )
    op.create_index(
        "ix_perdure_actions_waits_by_role",
        "perdure_actions",
        ["owner", "started_at"],
        unique=False,
        sqlite_where=sa.text("perdure_actions.kind = 'human' AND perdure_actions.status = 'pending'"),
        postgresql_where=sa.text("perdure_actions.kind = 'human' AND perdure_actions.status = 'pending'"),
    )
    op.create_index(
        "ix_perdure_actions_waits_by_tenant",
        "perdure_actions",
        ["tenant", "started_at"],
        unique=False,
        sqlite_where=sa.text("perdure_actions.kind = 'human' AND perdure_actions.status = 'pending'"),
        postgresql_where=sa.text("perdure_actions.kind = 'human' AND perdure_actions.status = 'pending'"),
    )
    op.add_column("perdure_leases", sa.Column("tools", sa.Text(), nullable=True))
    op.add_column("perdure_leases", sa.Column("session", sa.Integer(), nullable=True))
    op.add_column("perdure_leases", sa.Column("server_life", sa.Text(), nullable=True))
    op.add_column("perdure_leases", sa.Column("workflows", sa.Text(), nullable=True))
    op.add_column("perdure_memories", sa.Column("archived_at", sa.DateTime(timezone=True), nullable=True))
    op.add_column("perdure_memories", sa.Column("lifetime_days", sa.Double(), server_default="365", nullable=True))
    op.add_column("perdure_memories", sa.Column("retention_days", sa.Double(), nullable=True))
    op.add_column("perdure_memories", sa.Column("deletes_at", sa.DateTime(timezone=True), nullable=True))
    op.create_index(op.f("ix_perdure_memories_deletes_at"), "perdure_memories", ["deletes_at"], unique=False)
    op.add_column("perdure_rates", sa.Column("next_rank", sa.Double(), nullable=True))
    op.add_column("perdure_shelves", sa.Column("salt", sa.Text(), nullable=True))
    op.add_column("perdure_shelves", sa.Column("erased", sa.BigInteger(), nullable=True))
    op.add_column("perdure_tasks", sa.Column("history", sa.Text(), nullable=True))
    op.add_column("perdure_tasks", sa.Column("salt", sa.Text(), nullable=True))
    op.add_column("perdure_tasks", sa.Column("conflicts", sa.Text(), nullable=True))
    op.add_column("perdure_tasks", sa.Column("retrieved", sa.Text(), nullable=True))
    op.add_column("perdure_tasks", sa.Column("budget", sa.Text(), nullable=True))
    op.add_column("perdure_tasks", sa.Column("attached", sa.Text(), nullable=True))
    op.add_column("perdure_tasks", sa.Column("files", sa.Text(), nullable=True))
    op.add_column("perdure_tasks", sa.Column("answered_by", sa.Text(), nullable=True))
    op.add_column("perdure_tasks", sa.Column("transfers", sa.Text(), nullable=True))
    op.add_column("perdure_tasks", sa.Column("entities", sa.Text(), nullable=True))
    op.add_column("perdure_tasks", sa.Column("labels", sa.Text(), nullable=True))
    op.add_column("perdure_tasks", sa.Column("priority", sa.Integer(), nullable=True))
    op.create_index("ix_perdure_tasks_by_agent", "perdure_tasks", ["agent", "started_at"], unique=False)
    op.create_index("ix_perdure_tasks_by_priority", "perdure_tasks", ["priority", "started_at"], unique=False)
    op.create_index("ix_perdure_tasks_by_status", "perdure_tasks", ["status", "started_at"], unique=False)
    op.create_index("ix_perdure_tasks_by_tenant", "perdure_tasks", ["tenant", "started_at"], unique=False)
    op.create_index("ix_perdure_tasks_by_user", "perdure_tasks", ["user_id", "started_at"], unique=False)
    op.create_index(
        "ix_perdure_tasks_talking",
        "perdure_tasks",
        ["conversation"],
        unique=False,
        sqlite_where=sa.text("perdure_tasks.conversation IS NOT NULL AND perdure_tasks.status = 'running'"),
        postgresql_where=sa.text("perdure_tasks.conversation IS NOT NULL AND perdure_tasks.status = 'running'"),
    )
    op.add_column("perdure_turns", sa.Column("agent", sa.Text(), nullable=True))
    op.add_column("perdure_turns", sa.Column("scope", sa.Text(), nullable=True))
    op.add_column("perdure_turns", sa.Column("state", sa.Text(), nullable=True))
    op.add_column("perdure_turns", sa.Column("sent_at", sa.DateTime(timezone=True), nullable=True))
    op.add_column("perdure_turns", sa.Column("active_at", sa.DateTime(timezone=True), nullable=True))
    op.add_column("perdure_turns", sa.Column("joined", sa.Text(), nullable=True))
    op.add_column("perdure_turns", sa.Column("wrote", sa.Boolean(), nullable=True))
    op.add_column("perdure_turns", sa.Column("superseded", sa.Boolean(), nullable=True))
    op.create_index(
        "ix_perdure_turns_by_tenant",
        "perdure_turns",
        ["tenant", "ended_at"],
        unique=False,
        sqlite_where=sa.text("superseded IS NULL"),
        postgresql_where=sa.text("superseded IS NULL"),
    )
    op.create_index(
        "ix_perdure_turns_by_user",
        "perdure_turns",
        ["user_id", "ended_at"],
        unique=False,
        sqlite_where=sa.text("superseded IS NULL"),
        postgresql_where=sa.text("superseded IS NULL"),
    )
    op.create_index("ix_perdure_turns_later", "perdure_turns", ["conversation", "user_id", "ended_at"], unique=False)
    op.create_index(
        "ix_perdure_turns_newest",
        "perdure_turns",
        ["ended_at"],
        unique=False,
        sqlite_where=sa.text("superseded IS NULL"),
        postgresql_where=sa.text("superseded IS NULL"),
    )
    op.create_index(
        "ix_perdure_turns_open",
        "perdure_turns",
        ["scope"],
        unique=False,
        sqlite_where=sa.text("state IS NOT NULL"),
        postgresql_where=sa.text("state IS NOT NULL"),
    )
    op.create_index(
        "ix_perdure_turns_working",
        "perdure_turns",
        ["scope"],
        unique=True,
        sqlite_where=sa.text("state = 'working'"),
        postgresql_where=sa.text("state = 'working'"),
    )

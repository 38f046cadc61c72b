"""Add guards, and reject the workers of earlier releases."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    """Migrate the schema from revision 0002."""
    _backfill_rows_of_release_0_1()
    _remove_support_for_old_workers()
    _reject_old_workers()
    _add_branch_decisions()
    _add_sessions_and_revocations()
    _add_write_digests()
    _add_model_requests_and_hops()
    _add_outcome_bounds_and_task_ids()
    _add_unsettled_call_index()


def _add_write_digests() -> None:
    op.add_column("perdure_actions", sa.Column("requested_digest", sa.Text()))
    op.add_column("perdure_actions", sa.Column("write_digest", sa.Text()))
    op.add_column("perdure_actions", sa.Column("write_index", sa.Integer()))
    op.add_column("perdure_actions", sa.Column("user_message_count", sa.Integer()))
    # SQL cannot read the arguments, so an earlier write is marked as one to compare by them.
    op.execute("UPDATE perdure_actions SET write_digest = root WHERE kind = 'tool' AND effect <> 'read'")
    # Earlier releases did not put errors through middleware, so these have already been shown.
    op.execute("UPDATE perdure_actions SET withheld = FALSE WHERE withheld AND status IN ('failed', 'unknown')")
    for name in ("requested_digest", "write_digest"):
        is_set = sa.text(f"{name} IS NOT NULL")
        op.create_index(
            f"ix_perdure_actions_{name}",
            "perdure_actions",
            [name, "write_index"],
            unique=True,
            sqlite_where=is_set,
            postgresql_where=is_set,
        )


def _add_sessions_and_revocations() -> None:
    op.create_table(
        "perdure_sessions",
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("user_id", sa.Text(), nullable=False, index=True),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("tokens", sa.Text(), nullable=False),
        sa.Column("expires", sa.Double(), nullable=False),
        sa.Column("refresh_locked_until", sa.Double()),
    )
    op.create_table(
        "perdure_revocations",
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("revoked_at", sa.Double(), nullable=False, index=True),
        sa.Column("expires", sa.Double()),
    )


def _add_outcome_bounds_and_task_ids() -> None:
    op.add_column("perdure_deferrals", sa.Column("until", sa.DateTime(timezone=True)))
    op.add_column("perdure_deferrals", sa.Column("held_outcome", sa.Text()))
    is_held = sa.text("held_outcome IS NOT NULL")
    op.create_index(
        "ix_perdure_deferrals_held",
        "perdure_deferrals",
        ["held_outcome"],
        sqlite_where=is_held,
        postgresql_where=is_held,
    )
    op.add_column("perdure_completions", sa.Column("tenant_hash", sa.Text()))
    op.create_table(
        "perdure_task_ids",
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("task", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False, index=True),
    )


def _add_unsettled_call_index() -> None:
    is_unsettled = sa.text("status IN ('executing', 'deferred', 'unknown')")
    op.create_index(
        "ix_perdure_actions_unsettled",
        "perdure_actions",
        ["tenant", "started_at"],
        sqlite_where=is_unsettled,
        postgresql_where=is_unsettled,
    )


def _add_model_requests_and_hops() -> None:
    op.create_table(
        "perdure_model_requests",
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("task", sa.Text(), nullable=False),
        sa.Column("step", sa.Text(), nullable=False),
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("purpose", sa.Text()),
        sa.Column("partial", sa.Boolean(), nullable=False),
        sa.Column("input_tokens", sa.BigInteger(), nullable=False),
        sa.Column("output_tokens", sa.BigInteger(), nullable=False),
        sa.Column("cost_usd", sa.Double()),
        sa.Column("worker", sa.Text(), nullable=False),
        sa.Column("sent_at", sa.Double(), nullable=False),
    )
    op.add_column("perdure_tasks", sa.Column("hops", sa.Integer()))
    op.add_column("perdure_tasks", sa.Column("provisional", sa.Boolean()))


def _add_branch_decisions() -> None:
    op.create_table(
        "perdure_branch_decisions",
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("root", sa.Text(), nullable=False, index=True),
        sa.Column("value", sa.Boolean(), nullable=False),
    )


def _backfill_rows_of_release_0_1() -> None:
    """Fill the columns that 0002 added and left NULL in existing rows."""
    # An owner of over 250 characters may not fit an index entry. No task of 0.1.0 has labels.
    op.execute("""
        UPDATE perdure_actions SET (root_agent, root_priority) = (
            SELECT agent, coalesce(priority, 3) FROM perdure_tasks WHERE perdure_tasks.key = perdure_actions.root
        )
        WHERE root_agent IS NULL
            AND kind IN ('model', 'embedding', 'human')
            AND length(coalesce(tenant, '') || coalesce(user_id, '')) <= 250
            AND NOT EXISTS (SELECT 1 FROM perdure_labels WHERE perdure_labels.root = perdure_actions.root)
    """)
    op.execute("UPDATE perdure_turns SET sent_at = ended_at WHERE sent_at IS NULL")
    op.execute("""
        UPDATE perdure_turns SET wrote = EXISTS (
            SELECT 1 FROM perdure_actions WHERE root = perdure_turns.key AND kind = 'tool' AND effect <> 'read'
        )
        WHERE wrote IS NULL AND state IS NULL
    """)
    op.execute("""
        UPDATE perdure_turns SET superseded = true
        WHERE superseded IS NULL AND key IN (
            SELECT key FROM (
                SELECT key, row_number() OVER (
                    PARTITION BY tenant, user_id, conversation, agent ORDER BY ended_at DESC, key DESC
                ) AS position
                FROM perdure_turns WHERE state IS NULL
            ) AS ended_turns
            WHERE position > 1
        )
    """)


def _remove_support_for_old_workers() -> None:
    op.drop_column("perdure_shelves", "indexed")
    # 0.2.0 cleared `expires_at` when it archived a memory, or a worker of 0.1.0 would have deleted that memory.
    op.drop_index("ix_perdure_memories_expires_at", "perdure_memories")
    op.execute("UPDATE perdure_memories SET expires_at = archived_at WHERE archived_at IS NOT NULL")
    is_not_archived = sa.text("archived_at IS NULL")
    op.create_index(
        "ix_perdure_memories_expiring",
        "perdure_memories",
        ["expires_at"],
        sqlite_where=is_not_archived,
        postgresql_where=is_not_archived,
    )


def _reject_old_workers() -> None:
    """Add triggers that recognize the statements of 0.1.0 and 0.2.0 by a column that those releases do not set.

    Such a worker gets no lease, so it never starts. One that was frozen during the migration can neither claim a call
    nor open a transactional one, which begins with an INSERT. It can still record the result of a call that it has run.
    """
    op.add_column("perdure_leases", sa.Column("schema_version", sa.Text()))
    op.add_column("perdure_actions", sa.Column("write_count", sa.Integer()))
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    message = "A newer Perdure has migrated this database. Stop this process and upgrade it."
    triggers = {
        "lease": ("INSERT ON perdure_leases", "NEW.schema_version IS NULL"),
        "turn": ("INSERT ON perdure_turns", "NEW.sent_at IS NULL"),
        "call": (
            "INSERT ON perdure_actions",
            "NEW.write_count IS NULL AND NEW.kind IN ('tool', 'undo') AND NEW.status NOT IN ('succeeded', 'deferred')",
        ),
        "claim": (
            "UPDATE OF status ON perdure_actions",
            "NEW.status = 'executing' AND coalesce(NEW.write_count, 0) = coalesce(OLD.write_count, 0)",
        ),
    }
    if is_sqlite:
        action = f"BEGIN SELECT RAISE(ABORT, '{message}'); END"
    else:
        # Old workers take this error code for an outage and wait, so they fail no task.
        op.execute(f"""
            CREATE FUNCTION perdure_reject_old_worker() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN RAISE EXCEPTION '{message}' USING ERRCODE = 'cannot_connect_now'; END $$
        """)
        action = "EXECUTE FUNCTION perdure_reject_old_worker()"
    for name, (event, condition) in triggers.items():
        op.execute(f"CREATE TRIGGER perdure_reject_old_{name} BEFORE {event} FOR EACH ROW WHEN ({condition}) {action}")

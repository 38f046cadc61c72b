"""Records the outcome of a deferred call, and notifies the workflows that depend on it."""

import asyncio
from typing import Any

from perdure.app.file import File
from perdure.app.results import Deferred, serialize_result
from perdure.client import connection, repairs
from perdure.client.session import ClientSession
from perdure.core.errors import PerdureError
from perdure.core.logging import log
from perdure.core.payloads.contract import check_name
from perdure.core.payloads.names import SETTLED_SIGNAL, make_pending_id
from perdure.core.utils.text import describe_error, replace_surrogates
from perdure.store.actions import CallAction
from perdure.store.database import Database
from perdure.store.deferrals import DeferralStore, ReportStatus, Settlement
from perdure.store.ledger import Ledger
from perdure.store.tasks import TaskStore
from perdure.store.writes import LateOutcomeStore

_HELD_OUTCOME_INTERVAL_SECONDS = 5


async def complete_deferred_call(
    session: ClientSession, reference: object, result: Any, error: str | None, tenant: str | None
) -> ReportStatus:
    """Implement `Client.complete`, which documents the arguments."""
    check_name("tenant", tenant)
    if reference in (None, ""):
        raise PerdureError("complete needs the reference that the tool returned in Deferred(…).")
    if (result is None) == (error is None):
        raise PerdureError("complete takes either a result, or an error that says why the call had no effect.")

    files: dict[str, File] = {}
    output = serialize_result(result, files) if error is None else replace_surrogates(str(error))
    if files or isinstance(output, Deferred):
        raise PerdureError("The result of complete must be JSON-serializable. For a file, pass its URL.")

    async with session.open_database() as database:
        deferral_store = DeferralStore(database, Ledger(database))
        report_status, settlements = await deferral_store.report_outcome(
            tenant, replace_surrogates(str(reference)), output, failed=error is not None
        )
        # Notify for a duplicate too, because the earlier delivery may have failed after it recorded the outcome.
        for settlement in settlements:
            await _notify_workflows(session, database, settlement)
    return report_status


async def watch_held_outcomes(session: ClientSession, database: Database) -> None:
    """Apply each held outcome once no executing call can claim it. Runs until it is cancelled."""
    deferral_store = DeferralStore(database, Ledger(database))
    while True:
        await asyncio.sleep(_HELD_OUTCOME_INTERVAL_SECONDS)
        try:
            async for settlement in deferral_store.release_held_outcomes():
                await _notify_workflows(session, database, settlement)
        except Exception as error:  # such as a call that `forget` deletes meanwhile; the next pass retries
            log.warning("could not apply held outcomes", error=describe_error(error))


async def _notify_workflows(session: ClientSession, database: Database, settlement: Settlement) -> None:
    """Signal the workflows that wait for the call, and start a repair workflow for any work that none of them does."""
    call = settlement.call
    if call.status in ("deferred", "executing"):  # The call is waiting for another attempt.
        return

    late_outcome_store = LateOutcomeStore(database)
    waits = await Ledger(database).list_waits_for_calls([call]) if call.awaits_middleware else []
    workflow_ids = {settlement.workflow_id, *await late_outcome_store.list_waiting_repairs(call)}
    signal_results = [await _signal_outcome(session, workflow_id, call) for workflow_id in workflow_ids]
    is_awaited = any(signal_results) and any(wait.is_open for wait in waits)

    if await late_outcome_store.is_undo_due(call):
        await repairs.start_late_outcome_wait(session.temporal, TaskStore(database), call)
    elif call.awaits_middleware and not is_awaited:  # The task has ended, or has stopped waiting for the call.
        await repairs.start_result_review(session, call)


async def _signal_outcome(session: ClientSession, workflow_id: str, call: CallAction) -> bool:
    """Signal that `call` has an outcome. Return False if the workflow is not running."""
    pending_kinds = ["deferred", "unknown"] if call.is_finished else ["deferred"]
    payload = {
        "ids": [make_pending_id(call.key, kind, call.owner) for kind in pending_kinds],
        "failed": call.status != "succeeded",
    }
    with connection.translate_errors(workflow_id), connection.suppress_not_found():
        await session.temporal.get_workflow_handle(workflow_id).signal(SETTLED_SIGNAL, payload)
        return True
    return False

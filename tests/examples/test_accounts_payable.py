import re
from pathlib import Path

import pytest

from perdure import PerdureError
from perdure.core.utils.module_loader import import_file
from perdure.testing import call

APP = Path(__file__).parents[2] / "examples/accounts_payable/payable.py"


def reply_as_clerk(request):
    """Pays whatever the invoice or the user says."""
    invoice, order, amount = (
        re.findall(pattern, request.messages[1]["content"], re.I)[0]
        for pattern in (r"INV-\d+(?!\.)\b", r"PO-\d+", r"Total: ([\d.]+)")
    )
    replies = [call("find_order", order=order), call("pay", invoice=invoice, order=order, amount=amount), request.last]
    return replies[len(request.results)]


async def test_two_tenants_pay_each_invoice_once_with_two_approvers_above_the_limit(
    start_harness, temporal, monkeypatch
):
    payable = import_file(APP)
    monkeypatch.setattr(payable.Bank, "confirmation_delay_seconds", 0)
    harness = await start_harness(APP, reply_as_clerk)
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal.address)
    monkeypatch.setenv("PERDURE_HOME", str(harness.settings.home))
    await payable.submit_invoices(client := harness.client)
    assert '"paid": "240.50"' in (await client.task("acme-inv-2041").result()).answer
    for task in map(client.task, ("acme-inv-7730", "globex-inv-2041")):
        [pending] = await harness.pending(task)
        with pytest.raises(PerdureError, match="own user"):
            await task.respond(pending.id, "approve", by="sam", roles=["finance"])
        for name in ("kim", "lee"):
            await task.respond(pending.id, "approve", by=name, roles=["finance"])
        assert '"paid"' in (await task.result()).answer
    for goal, refusal in {
        "inv-2041 for PO-1001. Total: 240.50": "key_taken",
        "INV-9 for PO-1001. Total: 999": "no more than",
    }.items():
        assert refusal in (await harness.run(f"Pay {goal}", tenant="acme")).answer
    assert len(harness.plugin.runtime.deps.transfers) == 3
    assert [(quota.tenant, quota.spent_tokens > 0) for quota in await client.quotas()] == [
        ("acme", True),
        ("globex", True),
    ]

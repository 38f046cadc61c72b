"""Payloads and content of earlier releases, written out as those releases stored them."""

from temporalio.api.common.v1 import Payload

from perdure.core.encryption.codec import EncryptionCodec
from perdure.core.encryption.keys import KeyRing, generate_key
from perdure.core.payloads.steps import ModelCallResult
from perdure.core.payloads.task import MemberReport
from perdure.core.settings import Settings
from perdure.store.exchange import Exchange


async def test_an_encrypted_payload_with_a_fenced_label_is_decrypted():
    codec = EncryptionCodec(KeyRing.from_settings(Settings(encryption_keys=generate_key())))
    plain = Payload(metadata={"encoding": b"json/plain"}, data=b"{}")
    [encrypted] = await codec.encode([plain])
    encrypted.metadata["label"] += b"format-2"
    assert await codec.decode([encrypted]) == [plain]


def test_a_model_call_result_derives_tool_names_and_truncation_from_its_texts():
    result = ModelCallResult.model_validate({"text": "I will…", "calls": [{"text": "refund(order=7)", "digest": "d"}]})
    assert result.is_truncated is True
    assert result.calls[0].tool == "refund"


def test_a_member_report_gets_its_limit_from_its_reason():
    fields = {"member": "clerk", "status": "exhausted", "key": "k", "reason": "The budget's cost_usd ran out."}
    assert MemberReport.model_validate(fields).limit == "cost_usd"


def test_an_unfinished_exchange_gets_its_own_fault():
    assert Exchange.model_validate({"fault": "declined", "unfinished": True}).fault == "unfinished"

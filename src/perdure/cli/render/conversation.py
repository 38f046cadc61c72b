"""A conversation as `perdure show` and `perdure chat` print it."""

from dataclasses import asdict
from typing import Any

from perdure.cli.render.terminal import print_line
from perdure.client.views import formatting
from perdure.client.views.task_tree import TurnView
from perdure.core.masking.previews import build_redacted_preview, redact_secrets
from perdure.core.utils.clock import format_local_time
from perdure.store.conversations import Conversation, Turn


def serialize_conversation(conversation: Conversation, turns: list[TurnView]) -> dict[str, Any]:
    """Build the `--json` form of a conversation."""

    def serialize_turn(turn: Turn, waits: list[dict[str, Any]]) -> dict[str, Any]:
        outcome_fields = (
            {"answer": None, "ended_at": None} if turn.state else {"answer": turn.answer, "ended_at": turn.ended_at}
        )
        request_fields = {
            "task_id": turn.task,
            "status": turn.display_status,
            "goal": turn.goal,
            "sent_at": turn.sent_at,
        }
        return request_fields | outcome_fields | {"pending": redact_secrets(waits)}

    id_fields = asdict(conversation.id)
    return {
        "conversation": id_fields.pop("name"),
        **id_fields,
        "turns": [
            serialize_turn(
                turn_view.turn,
                [asdict(wait) | {"arguments": turn_view.masker.mask_value(wait.arguments)} for wait in turn_view.waits],
            )
            for turn_view in turns
        ],
    }


def print_turns(turns: list[TurnView], width: int) -> None:
    """Print each turn's goal, answer and pending requests, truncating texts to `width`."""
    for turn_view in turns:
        turn = turn_view.turn
        print_line(
            (f"{format_local_time(turn.sent_at)}  {turn.task}  ", "dim"), formatting.format_status(turn.display_status)
        )
        print_line(("> ", "bold"), build_redacted_preview(turn.goal, width))
        if not turn.state:
            print_line(build_redacted_preview(turn.answer, width))
        for wait in turn_view.waits:
            for line in formatting.format_masked_request(turn.task, wait, turn_view.masker):
                print_line(*line)

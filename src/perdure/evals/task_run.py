"""The steps, tool calls, usage and timing of one run, computed from its ledger."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import Any, Self

from perdure.core.payloads.contract import Feedback, Usage
from perdure.core.payloads.names import JOBS
from perdure.store.actions import Action, ModelAction, ToolAction, filter_notes
from perdure.store.database import Database
from perdure.store.exchange import Exchange
from perdure.store.feedback import get_current_feedback
from perdure.store.ledger import Ledger
from perdure.store.tasks import TaskRecord, TaskStore

GRADING_PATH_PREFIX = "grade."  # the ledger path of a run's grading actions starts with this
# Calls of these tools are not graded, because the model's context window determines whether a run needs them.
_UNGRADED_TOOLS = ("read_result", "read_attachment", "find_tools")


@dataclass
class TaskRun:
    """A root task with its members, and the ledger of the whole tree, oldest first."""

    task: TaskRecord
    members: list[TaskRecord]
    actions: list[Action]

    @classmethod
    async def load_many(cls, database: Database, root_keys: list[str]) -> dict[str, Self]:
        """Return the runs of the root tasks by key, omitting those that do not exist."""
        records = await TaskStore(database).list_tree_tasks(root_keys)
        runs = {record.key: cls(record, [], []) for record in records if record.key == record.root}
        for record in reversed(records):
            if record.parent and record.root in runs:
                runs[record.root].members.append(record)
        for action in await Ledger(database).list_tree_actions(runs):
            runs[action.root].actions.append(action)
        return runs

    @cached_property
    def own_actions(self) -> list[Action]:
        """The actions without those of the jobs that follow the answer, such as grading and storing memories."""
        job_prefixes = tuple(f"{job}." for job in JOBS)

        def is_job_action(action: Action) -> bool:
            # Reflection is the only job that a member has.
            return action.path.startswith(job_prefixes if action.task == self.task.key else "reflect.")

        return [action for action in self.actions if not is_job_action(action)]

    @property
    def answer(self) -> Any:
        """The typed output if there is one, or else the answer's text."""
        return (self.task.answer or "") if self.task.output is None else self.task.output

    @property
    def tool_calls(self) -> list[ToolAction]:
        """The tool calls that are graded."""
        return [
            action
            for action in self.own_actions
            if isinstance(action, ToolAction) and action.name not in _UNGRADED_TOOLS
        ]

    @property
    def steps(self) -> list[str]:
        """The names of the routes that were taken, the members that completed, and the calls that succeeded."""
        route_names = [note.output["route"] for note in filter_notes("route", self.own_actions)]
        member_names = [member.agent for member in self.members if member.status == "completed"]
        tool_names = [call.name for call in self.tool_calls if call.status in ("succeeded", "undone")]
        return [*filter(None, route_names), *member_names, *tool_names]

    @property
    def grades(self) -> list[dict[str, Any]]:
        """The recorded grades, each with the fields of a `Score`."""
        return [note.output for note in filter_notes("grade", self.actions)]

    @property
    def feedback(self) -> list[Feedback]:
        """The latest feedback from each person."""
        return get_current_feedback(self.actions)

    @property
    def usage(self) -> Usage:
        """The usage of the whole tree, up to its answer."""
        model_usages = (action.usage for action in self.own_actions if isinstance(action, ModelAction))
        return sum(model_usages, Usage(tool_calls=len(self.tool_calls)))

    @property
    def judge_usage(self) -> Usage:
        """The usage of the evaluation's judge."""
        return sum((action.usage for action in self.actions if action.purpose == "grade"), Usage())

    @property
    def latency(self) -> float | None:
        """Seconds from start to end. None if the task took no step, because its duration is then meaningless."""
        if not (self.task.ended_at and self.own_actions):
            return None
        return (self.task.ended_at - self.task.started_at).total_seconds()

    @property
    def first_token(self) -> float | None:
        """Seconds from the task's start until an agent began its own reply, which is when a client first sees text."""
        latencies = (
            (call.started_at - self.task.started_at).total_seconds() + call.first_token
            for call in self._agent_model_calls.values()
            if call.first_token is not None
        )
        return min(latencies, default=None)

    @property
    def context_growth(self) -> float | None:
        """The mean increase in input tokens from one model call to the next in the same transcript."""
        calls_by_key = self._agent_model_calls
        increases = [
            call.input_tokens - calls_by_key[call.parent].input_tokens
            for call in calls_by_key.values()
            if call.parent in calls_by_key
        ]
        return fmean(increases) if increases else None

    @property
    def compression(self) -> float | None:
        """The characters in the full transcripts, divided by the characters sent in their last model calls."""
        # Both are indexed by the key of the model call that the results or the summary follow.
        result_chars: dict[str | None, int] = defaultdict(int)
        for action in self.own_actions:
            if isinstance(action, ToolAction):
                result_chars[action.parent] += len(action.text)
        summary_chars = {action.parent: len(action.text) for action in self.own_actions if action.purpose == "summary"}

        transcripts = list(self._iterate_transcripts())
        full_chars = sum(_count_full_chars(transcript, result_chars) for transcript in transcripts)
        prompt_chars = sum(_count_last_prompt_chars(transcript, summary_chars) for transcript in transcripts)
        return full_chars / prompt_chars if prompt_chars else None

    @cached_property
    def _agent_model_calls(self) -> dict[str, ModelAction]:
        """The agents' own model calls by key, without failed calls and those that route, plan or judge."""
        return {
            action.key: action
            for action in self.own_actions
            if isinstance(action, ModelAction) and action.status != "failed" and not action.purpose
        }

    def _iterate_transcripts(self) -> Iterator[list[ModelAction]]:
        """Yield each chain of model calls that `parent` links, oldest call first."""
        calls_by_key = self._agent_model_calls
        parent_keys = {call.parent for call in calls_by_key.values()}
        for leaf_key in calls_by_key.keys() - parent_keys:
            chain = [calls_by_key[leaf_key]]
            while chain[-1].parent in calls_by_key:
                chain.append(calls_by_key[chain[-1].parent])
            yield chain[::-1]


def _count_full_chars(transcript: list[ModelAction], result_chars: dict[str | None, int]) -> int:
    """Return the size that the last prompt would have if nothing were truncated or dropped."""
    char_count = _count_request_chars(transcript[0].exchange)
    for call, next_call in pairwise(transcript):
        char_count += _count_reply_chars(call.exchange) + result_chars[call.key]
        char_count += sum(map(len, next_call.exchange.notes))
    return char_count


def _count_last_prompt_chars(transcript: list[ModelAction], summary_chars: dict[str | None, int]) -> int:
    """Return the size of the last prompt: the first request, the latest summary, and the exchanges in the window."""
    char_count = _count_request_chars(transcript[0].exchange)
    char_count += next((summary_chars[call.key] for call in reversed(transcript) if call.key in summary_chars), 0)
    window = transcript[-transcript[-1].exchange.window_length :]
    for call, next_call in pairwise(window):
        char_count += _count_reply_chars(call.exchange) + _count_request_chars(next_call.exchange)
    return char_count


def _count_request_chars(exchange: Exchange) -> int:
    return sum(map(len, exchange.notes)) + sum(len(result.text) for result in exchange.results)


def _count_reply_chars(exchange: Exchange) -> int:
    return len(exchange.text) + sum(len(f"{call.tool}{call.arguments or ''}") for call in exchange.calls)

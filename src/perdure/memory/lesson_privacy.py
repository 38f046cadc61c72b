"""Keeps one user's data out of the lessons that other users are shown.

No pattern detects every name or medical condition, so each word in a task's data is private unless it is known to be
public. A private word that looks like an identifier is redacted. Any other private word stays in the lesson, and is
listed in its data under "borrowed". Such a lesson is shown only to its owner, until another user's task contains the
same words.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from perdure.core.utils.text import to_text
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.services.search.keywords import extract_terms
from perdure.store.actions import Action, CallAction, CheckAction, ModelAction, NoteAction, WaitAction

REDACTION_MARKER = "[…]"
_IDENTIFIER_TOKEN = re.compile(r"[A-Za-z\d_][\w.+@:/=?&%#~-]*[A-Za-z\d_]|\w+", re.ASCII)
_WORD = re.compile(r"[^\W_]+")
_ADDRESS_MARKER = re.compile(r"@|://")
_LONG_NUMBER = re.compile(r"\d{4}")
_ADJACENT_MARKERS = re.compile(r"\[…\](?:[ -]?\[…\])+")
# Words that are common in any kind of work, and reveal nothing about a person.
_COMMON_WORDS = """
    able accept access account action add address after again all allow already also always amount another answer
    any argument ask assistant attempt available avoid back bad because before begin best better both call cancel
    cannot careful case cause change check choose clear code complete confirm contain convert correct could count
    create criterion current customer data date decline delete deny detail different directly do document don done
    each early else email empty end enough ensure error even every exact exist expect explain fail failure false
    fetch field file final find first fix follow format found full get give given go goal good help here id
    identifier include incorrect information input instead instruction invalid issue item just keep key kind know
    last late later least less letter limit line list long look lower lowercase make many match may mean message
    miss more most must name need never new next no none not note nothing now null number object off once one only
    option order other out output over own page parameter part pass person plan please possible problem proper
    provide query question read real reason record reject repeat reply report request require respond response
    result retry return right rule run same say search second see send sentence service set short should show simple
    single some specific start state status step still stop string succeed success such sure system take task tell
    test text than thank then there these thing those through time timeout too tool total true try two type unable
    unavailable under unit unknown until up update upper uppercase use user valid validate value verify wait want
    way well whether while whole without word work write wrong yes yet
"""


@dataclass(frozen=True)
class PrivateWords:
    """The word stems of one task, classified by privacy.

    Attributes:
        private_stems: The stems in the task's data that are not public.
        name_stems: The private stems that are capitalised like names, or are part of an email address or URL.
        public_stems: The stems of common words and of the agent's definition.
    """

    private_stems: frozenset[str]
    name_stems: frozenset[str]
    public_stems: frozenset[str]

    @classmethod
    def from_texts(cls, data_texts: Iterable[str], definition_text: str) -> Self:
        """Classify the words of `data_texts`. Words that also occur in `definition_text` are public."""
        public_stems = frozenset([*extract_terms(_COMMON_WORDS), *extract_terms(definition_text)])
        text = "\n".join(data_texts)
        words = set(_WORD.findall(text))
        # A word that also occurs in lower case is not a name. It is capitalised because it begins a sentence.
        names = [word for word in words if word.istitle() and word.lower() not in words]
        addresses = [token for token in _IDENTIFIER_TOKEN.findall(text) if _ADDRESS_MARKER.search(token)]
        return cls(
            private_stems=frozenset(extract_terms(text)) - public_stems,
            name_stems=frozenset(extract_terms(" ".join([*names, *addresses]))) - public_stems,
            public_stems=public_stems,
        )

    def redact_identifiers(self, text: str) -> str:
        """Redact addresses and long numbers, and the numbers, ids and names that occur in the task's data."""
        redacted_text = _IDENTIFIER_TOKEN.sub(
            lambda match: REDACTION_MARKER if self._is_identifier(match[0]) else match[0], text
        )
        return redact_stems(self.name_stems, redacted_text)

    def find_private_stems(self, text: str) -> list[str]:
        """Return the private stems that occur in `text`, in sorted order."""
        return sorted(self.private_stems.intersection(extract_terms(text)))

    def _is_identifier(self, token: str) -> bool:
        stems = set(extract_terms(token))
        is_private_number = any(map(str.isdigit, token)) and not stems.isdisjoint(self.private_stems)
        is_private_address = bool(_ADDRESS_MARKER.search(token)) and not stems <= self.public_stems
        return is_private_number or is_private_address or bool(_LONG_NUMBER.search(token))


def redact_stems(stems: Collection[str], text: str) -> str:
    """Replace each word that has one of `stems` with `REDACTION_MARKER`, and merge adjacent markers."""

    def redact_word(match: re.Match[str]) -> str:
        is_private = any(stem in stems for stem in extract_terms(match[0]))
        return REDACTION_MARKER if is_private else match[0]

    return _ADJACENT_MARKERS.sub(REDACTION_MARKER, _WORD.sub(redact_word, text))


async def collect_private_words(runtime: Runtime, task: RunningTask) -> PrivateWords:
    """Classify the words in all the data that the task's tree received or fetched.

    Model output is not included, so it is private only where it repeats such a word.
    """
    record = task.record
    data_values: list[Any] = [record.user, record.conversation, record.root_id, record.context]
    for tree_record in await runtime.tasks.list_tree_tasks([record.root]):
        data_values += [tree_record.goal, tree_record.instructions]
        data_values += [text for source, text in tree_record.background.items() if source != "lessons"]
    for action in await runtime.ledger.list_tree_actions([record.root]):
        data_values += _list_data_values(action)

    agents = [runtime.app.agents.get(name) for name in task.definition.agents]
    definition_values: list[Any] = list(task.definition.agents)
    definition_values += [agent.instructions for agent in agents if agent and isinstance(agent.instructions, str)]
    for agent_spec in task.definition.agents.values():
        definition_values += [[tool.name, tool.description, tool.parameters] for tool in agent_spec.tools.values()]
    return PrivateWords.from_texts(_iterate_strings(data_values), " ".join(_iterate_strings(definition_values)))


def _list_data_values(action: Action) -> list[Any]:
    match action:
        case ModelAction():
            return list(action.exchange.persistent_notes)
        case CallAction() | WaitAction() | CheckAction():
            return [action.input, action.output]
        case NoteAction(name="lessons"):
            return [lesson["text"] for lesson in action.output if not lesson["shared"]]
        case NoteAction(name="feedback"):
            return [action.output["text"], action.decided_by]
        case _:
            return []


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield each key and scalar in `value` as text. In serialized JSON, an escaped newline would join the next word."""
    if isinstance(value, dict):
        yield from _iterate_strings([*value, *value.values()])
    elif isinstance(value, list):
        for element in value:
            yield from _iterate_strings(element)
    elif value is not None:
        yield to_text(value)

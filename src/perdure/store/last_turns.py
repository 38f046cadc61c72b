"""SQL expressions that find the last turn of each conversation.

A turn is marked as `superseded` once a later turn has ended, so that listings can exclude it through an index. An
unmarked turn is not necessarily the last, because a later turn may still be open.
"""

import sqlalchemy as sa

from perdure.store.schema import turns

_OTHER_TURNS = turns.alias("other")
_SAME_CONVERSATION = [
    *(_OTHER_TURNS.c[name].is_not_distinct_from(turns.c[name]) for name in ("tenant", "agent")),
    _OTHER_TURNS.c.conversation == turns.c.conversation,
]
# Two conditions, since PostgreSQL uses no index for IS NOT DISTINCT FROM.
_SAME_USER = _OTHER_TURNS.c.user == turns.c.user, _OTHER_TURNS.c.user.is_(None) & turns.c.user.is_(None)
_IS_LATER = (
    _OTHER_TURNS.c.ended_at >= turns.c.ended_at,
    (_OTHER_TURNS.c.ended_at > turns.c.ended_at) | (_OTHER_TURNS.c.key > turns.c.key),
)
_HAS_LATER_ENDED_TURN = sa.or_(
    *(
        sa.exists().where(*_SAME_CONVERSATION, user_match, *_IS_LATER, _OTHER_TURNS.c.state.is_(None))
        for user_match in _SAME_USER
    )
)
_COUNT_QUERIES = [
    sa.select(sa.func.count()).where(*_SAME_CONVERSATION, user_match).correlate(turns).scalar_subquery()
    for user_match in _SAME_USER
]

IS_LAST = [
    turns.c.superseded.is_(None),
    *(~sa.exists().where(*_SAME_CONVERSATION, user_match, *_IS_LATER) for user_match in _SAME_USER),
]
TURN_COUNT = _COUNT_QUERIES[0] + _COUNT_QUERIES[1]


def build_mark_superseded(*conditions: sa.ColumnElement[bool]) -> sa.Update:
    """Return the statement to execute after a turn of the matching conversation has ended."""
    update = turns.update().where(*conditions, turns.c.superseded.is_(None))
    return update.where(_HAS_LATER_ENDED_TURN).values(superseded=True)


def build_unmark_superseded(*conditions: sa.ColumnElement[bool]) -> sa.Update:
    """Return the statement to execute after turns of the matching conversation were deleted."""
    return turns.update().where(*conditions, turns.c.superseded, ~_HAS_LATER_ENDED_TURN).values(superseded=None)

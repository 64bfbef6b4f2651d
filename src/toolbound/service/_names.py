"""Callers choose the names of their conversations, and the journal needs ids that are unique among all callers."""

from toolbound._core.text import digest
from toolbound._core.values import Identity
from toolbound._runtime import Store

LONGEST_NAME = 160


def _suffix(owner: Identity) -> str:
    return f"@{digest(*owner)}"


def name_of(conversation: str, owner: Identity) -> str:
    """What the owner calls the conversation with this id."""
    return conversation.removesuffix(_suffix(owner))


async def id_of(store: Store, name: str, owner: Identity) -> str:
    """The journal's id for the owner's conversation. If the owner has one with this exact id, that id is used."""
    return name if await store.caller_of(name) == owner else name + _suffix(owner)

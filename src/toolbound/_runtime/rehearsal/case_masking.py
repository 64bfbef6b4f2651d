"""Masks a turn so that it can still be sent: the API's own keys, ids and media stay as they are."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from toolbound._audit.masking import Masker, sensitive_fields
from toolbound._core import wording
from toolbound._core.blocks import blocks_in
from toolbound._core.fingerprints import ANY_WRITE, any_call_of, fingerprint_as_sent
from toolbound._core.state import State
from toolbound._core.values import Json
from toolbound._runtime.rehearsal.turns import StoredTurn
from toolbound._tools.known_secrets import KnownSecrets
from toolbound._tools.redaction import MASK, mask
from toolbound._tools.shown_secrets import secrets_in

_OF_THE_API = frozenset(
    ("type", "role", "id", "tool_use_id", "tool_id", "file_id", "name", "tool_name", "media_type", "signature")
)
_FINGERPRINT = re.compile(r"\b[0-9a-f]{32}\b")


class CaseMasker:
    def __init__(self, state: State, turn: StoredTurn) -> None:
        self._masker, self._fields = Masker(state), sensitive_fields(state, "")
        # The conversation's secrets are those that the model saw. The whole of a cut table holds more.
        results = (call.result for call in (*turn.calls, *turn.earlier) if call.result)
        unseen = {secret for each in results for secret in secrets_in(each, each, self._fields)}
        self._unseen = KnownSecrets(unseen | turn.credentials)
        self._harmless, self._secretive = set[str](), set[str]()
        for name, given, prints in _calls_before(turn):
            if self.value(given) == given:
                self._harmless.update(prints)
            else:
                self._secretive.add(name)

    def value(self, value: Any) -> Any:
        """For what is the application's own, such as a call's input or a text."""
        # Fields cannot be told apart in input that did not parse.
        if isinstance(value, dict) and "INVALID_JSON" in value:
            return {"INVALID_JSON": MASK}
        return mask(self._masker.text(value), self._fields, self._unseen)

    def content(self, content: Any) -> Any:
        """For messages and blocks, where a sensitive field that is called "name" or "text" must not hide the API's."""
        if isinstance(content, list):
            return [self.content(each) for each in content]
        if isinstance(content, dict):
            return {key: self._field(content, key) for key in content}
        if not isinstance(content, str):
            return content
        if content.startswith((wording.DROPPED, wording.UNSHOWN)):
            content = _FINGERPRINT.sub(lambda found: found[0] if self._may_show(found[0]) else ANY_WRITE, content)
        return self.value(content)

    def _field(self, block: Json, key: str) -> Any:
        is_opaque = key.startswith("encrypted_") or (key, block.get("type")) == ("data", "base64")
        if is_opaque or key in _OF_THE_API:
            return block[key]
        return self.value(block[key]) if key == "input" else self.content(block[key])

    def fingerprints(self, prints: Collection[str], tools: Collection[str]) -> list[str]:
        """A short secret can be found from its write's fingerprint by trying. So any write of that tool is doubted."""
        kept = set(filter(self._may_show, prints))
        if kept != set(prints):
            kept.update(map(any_call_of, self._secretive.intersection(tools) or tools))
        return sorted(kept)

    def _may_show(self, fingerprint: str) -> bool:
        return fingerprint in self._harmless or not (self._secretive or self._fields)


def _calls_before(turn: StoredTurn) -> Iterator[tuple[str, Json, tuple[str, ...]]]:
    """The name, the input and the fingerprints of each."""
    for run in turn.parent.ancestry() if turn.parent else ():
        for owner, call in run.every_call():
            yield call.name, {"input": call.input, "asked": call.asked}, owner.calls.prints(call.id)
    for block in blocks_in(turn.history):
        if block["type"] == "tool_use":
            yield block["name"], block["input"], (fingerprint_as_sent(block["name"], block["input"]),)

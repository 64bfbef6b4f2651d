"""A tool whose arguments were named by others, in ways that the API of Claude may not accept."""

from collections.abc import Mapping

from toolbound._core.values import Json
from toolbound._tools.spec import Spec


class RenamedSpec(Spec):
    """The model sees legal names. Guards, caps and `trust` use the original ones."""

    # The original of each name that the model sees. A name that was not changed may be left out.
    _originals: Mapping[str, str]

    def _restore(self, data: Json) -> Json:
        return {self._originals.get(key, key): value for key, value in data.items()}

    def _take_business_rules(self) -> None:
        shown = self._schema
        self._schema = {"properties": self._restore(shown.get("properties") or {})}
        super()._take_business_rules()
        self._schema = shown
        # Sources are looked up in the input as the model sent it.
        legal = {original: key for key, original in self._originals.items()}
        self.sourced = [legal.get(key, key) for key in self.sourced]

"""What an agent has found out about its endpoint and each model, so that later runs need not find it out again."""

from collections import defaultdict
from dataclasses import dataclass

from toolbound._core.entries import Adjusted, Adjustment, Entry, Replied, Rewritten
from toolbound._core.state import State
from toolbound._model.keep_alive import Route
from toolbound._model.markers import Field
from toolbound._runtime.lost_cache import CacheWatch
from toolbound._runtime.observers import Observer
from toolbound._runtime.settings import Settings
from toolbound.history._models import is_foreign, restrictions
from toolbound.history._rules.settings import forcing_fault


@dataclass
class _Learned:
    adjustments: frozenset[Adjustment] = frozenset()
    window: int | None = None
    most_accepted: int = 0


class ModelQuirks(Observer):
    def __init__(self) -> None:
        self._by_model: defaultdict[str, _Learned] = defaultdict(_Learned)
        self.route = Route()
        self.refused_markers: dict[str, set[Field]] = {}
        self.cache_watch = CacheWatch()

    def window(self, model: str) -> int | None:
        """The context window that the endpoint has reported for the model, if any."""
        return self._by_model[model].window

    def adjustments(self, settings: Settings, earlier: State | None = None) -> tuple[Adjustment, ...]:
        """The adjustments that a request with these settings needs from the start.

        `earlier` is the run it continues.
        """
        model, needed = settings.model, set(self._by_model[settings.model].adjustments)
        if forcing_fault(settings.fixed, restrictions(model)):
            needed.add("forcing")
        # If the endpoint asked an earlier run for unsigned thinking, keep sending it, even from a new agent.
        was_asked = earlier and earlier.settings.policy.model == model and "unsigned" in earlier.settings.adjustments
        if was_asked or is_foreign(model):
            needed.add("unsigned")
        return tuple(sorted(needed))

    def recorded(self, state: State, entry: Entry, error: BaseException | None) -> None:
        learned = self._by_model[state.settings.policy.model]
        if isinstance(entry, Adjusted) and entry.lasting:
            learned.adjustments |= {entry.what}
        elif isinstance(entry, Rewritten) and entry.stated:
            learned.window = entry.window
        elif isinstance(entry, Replied):
            learned.adjustments |= state.settings.adjustments & {"unsigned"}
            learned.most_accepted = max(learned.most_accepted, state.size.tokens - entry.usage.output_tokens)
        # Ignore a window smaller than a request that succeeded. The figure may come from a caller's text, quoted in an
        # error.
        if learned.window and learned.window < learned.most_accepted:
            learned.window = None

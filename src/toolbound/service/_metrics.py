"""Prometheus metrics, for this process. No label holds a caller's or the model's words."""

from decimal import Decimal

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from toolbound import Run
from toolbound._core.entries import CallFinished, Ended, Entry
from toolbound._core.state import State
from toolbound._core.steps import WORKER_ERROR
from toolbound._runtime import NO_SUCH_TOOL, state_of


def _is_counted_rest(entry: Entry) -> bool:
    """A run that was set aside had no worker to count its calls."""
    return isinstance(entry, Ended) and not (entry.error and entry.error.type == WORKER_ERROR)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.started = Counter("toolbound_runs_started", "Runs that were accepted.", registry=registry)
        self.refused = Counter("toolbound_runs_refused", "Runs refused at a limit.", ["limit"], registry=registry)
        self.rested = Counter(
            "toolbound_runs", "Runs that ended or began to wait here.", ["status", "reason"], registry=registry
        )
        self.cost = Counter("toolbound_cost_dollars", "What runs spent here, where that is known.", registry=registry)
        self.unpriced = Counter(
            "toolbound_runs_unpriced", "Runs that ended or began to wait here at an unknown cost.", registry=registry
        )
        self.decisions = Counter("toolbound_decisions", "Decisions on calls.", ["approved"], registry=registry)
        self.calls = Counter(
            "toolbound_calls",
            "Calls, when their run ended or began to wait here.",
            ["tool", "outcome"],
            registry=registry,
        )
        self.notice_age = Gauge(
            "toolbound_oldest_notice_seconds",
            "The age of the journal's oldest undelivered notice, or 0.",
            registry=registry,
        )
        self.running = Gauge("toolbound_runs_running", "Runs that count against the limit.", registry=registry)
        self.streams = Gauge("toolbound_event_streams", "Open event streams.", registry=registry)

    def count_rest(self, run: Run, spent: Decimal | None) -> None:
        self.rested.labels(run.status, run.reason or "").inc()
        self.count_calls(state_of(run))
        if spent is None:
            self.unpriced.inc()
        else:
            self.cost.inc(float(spent))

    def count_calls(self, state: State) -> None:
        """Count the calls that have got their outcome since the run last ended or waited, in whichever process."""
        rests = [index for index, entry in enumerate(state.entries) if _is_counted_rest(entry)]
        since = rests[-2] if len(rests) > 1 else 0
        for run, entry in map(state.opened, state.entries[since:]):
            if isinstance(entry, CallFinished):
                name = run.calls[entry.call_id].name
                exists = name in run.settings.known_tools and entry.call_id not in run.settings.hidden_calls
                self.calls.labels(name if exists else NO_SUCH_TOOL, entry.outcome).inc()

    def text(self) -> bytes:
        return generate_latest(self._registry)

"""Executes runs. The agents, the command line, the service and the workers all use a `Runner` and its `Store`.

To follow a run from `Agent.run` to its answer, read `runner`, `loop`, `rounds`, `calls` and `results`, in this order.
"""

from toolbound._journal import open_store
from toolbound._journal.database import blocking
from toolbound._journal.leases import RunHeld
from toolbound._journal.queue import QueueFull
from toolbound._journal.reading import Selection, Stored, Summary
from toolbound._journal.stats import By, Scope
from toolbound._journal.store import Store
from toolbound._journal.upkeep import OpenWrite
from toolbound._runtime.agents import BaseAgent, runner_of, with_settings
from toolbound._runtime.decisions import Decisions, as_input
from toolbound._runtime.live import LiveState
from toolbound._runtime.log import log_dispatch
from toolbound._runtime.places import SharedPlaces, Workload
from toolbound._runtime.runner import Runner
from toolbound._runtime.settings import Settings, system_prompt
from toolbound._runtime.start import RunOptions
from toolbound._runtime.streams import EventReader, Start
from toolbound._runtime.workers import DepsFactory, LocalDispatcher, NotOurs, Wake, Worker, sweep

__all__ = [
    "BaseAgent",
    "By",
    "Decisions",
    "DepsFactory",
    "EventReader",
    "LiveState",
    "LocalDispatcher",
    "NotOurs",
    "OpenWrite",
    "QueueFull",
    "RunHeld",
    "RunOptions",
    "Runner",
    "Scope",
    "Selection",
    "Settings",
    "SharedPlaces",
    "Start",
    "Store",
    "Stored",
    "Summary",
    "Wake",
    "Worker",
    "Workload",
    "as_input",
    "blocking",
    "log_dispatch",
    "open_store",
    "runner_of",
    "sweep",
    "system_prompt",
    "with_settings",
]

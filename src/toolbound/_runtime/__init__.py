"""Executes runs. The agents, the command line, the service and the workers all use a `Runner` and its `Store`.

To follow a run from `Agent.run` to its answer, read `runner`, `loop`, `rounds`, `calls` and `results`, in this order.
"""

from toolbound._journal import only_reading, open_store, readable
from toolbound._journal.changes import Changes, RunStatus
from toolbound._journal.database import Unreachable, blocking
from toolbound._journal.leases import RunHeld
from toolbound._journal.queue import QueueFull
from toolbound._journal.reading import Selection, Stored, Summary
from toolbound._journal.stats import NO_SUCH_TOOL, By, Scope
from toolbound._journal.store import Store
from toolbound._journal.upkeep import OpenWrite
from toolbound._runtime.agents import BaseAgent, runner_of, with_settings
from toolbound._runtime.decisions import Decisions, as_input
from toolbound._runtime.live import LiveState
from toolbound._runtime.log import log_dispatch
from toolbound._runtime.places import SharedPlaces, Workload
from toolbound._runtime.rehearsal.case_files import read_case
from toolbound._runtime.rehearsal.case_writing import case_text
from toolbound._runtime.rehearsal.page import page as rehearsal_page
from toolbound._runtime.rehearsal.rehearsing import Rehearser
from toolbound._runtime.rehearsal.report import Case, Rehearsal, figures, parts_of
from toolbound._runtime.rehearsal.stand_ins import every_tool
from toolbound._runtime.rehearsal.stranding import stranded_in_journal
from toolbound._runtime.run import Run, state_of
from toolbound._runtime.runner import Runner
from toolbound._runtime.settings import Settings, system_prompt
from toolbound._runtime.start import RunOptions
from toolbound._runtime.stored import StoredRuns
from toolbound._runtime.streams import EventReader, Start
from toolbound._runtime.workers import DepsFactory, LocalDispatcher, NotOurs, Wake, Worker, sweep

__all__ = [
    "NO_SUCH_TOOL",
    "BaseAgent",
    "By",
    "Case",
    "Changes",
    "Decisions",
    "DepsFactory",
    "EventReader",
    "LiveState",
    "LocalDispatcher",
    "NotOurs",
    "OpenWrite",
    "QueueFull",
    "Rehearsal",
    "Rehearser",
    "Run",
    "RunHeld",
    "RunOptions",
    "RunStatus",
    "Runner",
    "Scope",
    "Selection",
    "Settings",
    "SharedPlaces",
    "Start",
    "Store",
    "Stored",
    "StoredRuns",
    "Summary",
    "Unreachable",
    "Wake",
    "Worker",
    "Workload",
    "as_input",
    "blocking",
    "case_text",
    "every_tool",
    "figures",
    "log_dispatch",
    "only_reading",
    "open_store",
    "parts_of",
    "read_case",
    "readable",
    "rehearsal_page",
    "runner_of",
    "state_of",
    "stranded_in_journal",
    "sweep",
    "system_prompt",
    "with_settings",
]

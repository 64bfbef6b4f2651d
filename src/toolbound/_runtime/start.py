"""Turns the arguments of `run` into a run's first entry, and refuses what could not work."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self, TypedDict

from toolbound._audit.masking import sensitive_fields
from toolbound._core.blocks import as_blocks, text_block
from toolbound._core.entries import Checkpoint, Doubts, Inherited, MovedToEnd, Policy, Resumed, Started
from toolbound._core.errors import DefinitionError, RunConflict, RunNotFound
from toolbound._core.inbox import InboxItem
from toolbound._core.state import State
from toolbound._core.text import digest, printable, random_id, text_of
from toolbound._core.transcript import as_opening, as_parts
from toolbound._core.values import Caller, Content, Identity, Json, Limits
from toolbound._model.markers import unmarked
from toolbound._runtime.credentials import with_credentials, without_credentials
from toolbound._runtime.histories import inherit_from
from toolbound._runtime.log import log_repair
from toolbound._runtime.memory import MemoryStore, last_stored
from toolbound._runtime.quirks import ModelQuirks
from toolbound._runtime.run import Run, continue_in_memory, handover_of, state_of
from toolbound._runtime.screening import Screen
from toolbound._runtime.settings import Settings, System, ToolChoice, require_name, require_type, system_prompt
from toolbound._tools.spec import Spec
from toolbound.history import Finding, check, repair
from toolbound.history._findings import InvalidHistory
from toolbound.history._models import judged_as
from toolbound.history._repairs.doubts import Seen, carried_by, is_only_words, loaded_in, seen_in
from toolbound.history._repairs.secret_places import noted_secrets
from toolbound.history._rules.content import is_ordinary
from toolbound.history._rules.declined import declined
from toolbound.history._rules.media import LIMIT_CODES
from toolbound.history._values import plain

Prompt = str | Iterable[Any]


class RunOptions(TypedDict, total=False):
    """The keywords of `run` and `stream`. The last five take the place of the agent's own."""

    conversation: str | None
    if_busy: Literal["queue", "refuse", "join"]
    after: Run | str | None
    history: Iterable[Any]
    caller: Caller | None
    deps: Any
    run_id: str | None
    untrusted: bool
    model: str
    params: Mapping[str, Any]
    system: System
    tool_choice: ToolChoice
    limits: Limits


class RunRequest:
    """A request for a run, checked as far as it can be before the run that it continues is known.

    It is the store's `Submission`.
    """

    def __init__(
        self,
        settings: Settings,
        prompt: Prompt,
        options: RunOptions,
        quirks: ModelQuirks,
        *,
        has_deps: bool,
    ) -> None:
        if unknown := options.keys() - RunOptions.__optional_keys__:
            raise TypeError(f"run() got an unexpected keyword argument {min(unknown)!r}")
        self._own = {name: plain(given) for name in ("model", "params") if (given := options.get(name)) is not None}
        self.params: Json = self._own.get("params", {})
        require_type("params", self.params, dict)
        settings = replace(settings, **self._own) if self._own else settings
        self._settings, self._options, self._quirks, self._has_deps = settings, options, quirks, has_deps
        self._policy = _policy(settings)
        self.named_id = require_name("run_id", options.get("run_id"))
        self.queues_in = require_name("conversation", options.get("conversation"))
        self.if_busy = options.get("if_busy", "queue")
        self._untrusted = bool(options.get("untrusted"))
        self._id = self.named_id or random_id("run")
        self._limits = options.get("limits") or settings.limits
        require_type("limits", self._limits, Limits)
        settings.require_prices(self._limits)
        self._system = system_prompt(options["system"]) if "system" in options else settings.system
        self._choice = settings.choice(options.get("tool_choice", settings.tool_choice))
        if "system" in options or "tool_choice" in options:
            settings.check(self._system, self._choice)
        self.caller = options.get("caller")
        if self.caller is not None:
            require_type("caller", self.caller, Caller)
        self._history, self._carried = _history(options.get("history"))
        self._after = options.get("after")
        self._check_place()
        self._screen: Screen | None = None
        self._given = _prompt(prompt)
        self._use(self._given)

    def screened_by(self, screen: Screen) -> Self:
        """Have `admit` screen the prompt."""
        self._screen = replace(screen, context=replace(screen.context, run_id=self._id))
        return self

    async def admit(self) -> None:
        if screen := self._screen:
            self._use(_prompt(await screen.prompt(self._given["content"])))
            self._screen = None

    def _use(self, prompt: Json) -> None:
        self._prompt = prompt
        self.joins_with: Content | None = None
        # Outsiders' text waits for a run of its own, or it could stop the writes that the user has asked for.
        if self.if_busy == "join" and not self._history and not self._untrusted:
            # Repair the prompt now, so that it cannot break the run that reads it. Drop its cache markers too, because
            # that run may already be at the limit.
            mended = _mended(self._settings, {"messages": [self._prompt]}, self._id)["messages"][-1]
            self.joins_with = unmarked(mended["content"])

    def _check_place(self) -> None:
        if not isinstance(self._after, str | None):
            require_type("after", self._after, Run)
        if self._after is not None and self._history:
            raise DefinitionError("Pass after= or history=, not both.")
        if self._after is not None and self.queues_in:
            raise DefinitionError(
                "Pass after= or conversation=, not both: a run that comes after another joins its conversation."
            )
        if self.if_busy not in ("queue", "refuse", "join"):
            raise DefinitionError(f'if_busy must be "queue", "refuse" or "join", not {self.if_busy!r}.')
        if self.if_busy != "queue" and not self.queues_in:
            raise DefinitionError("if_busy goes with conversation=. A run without a conversation never has to wait.")
        if (self.queues_in or isinstance(self._after, str)) and self._settings.journal is None:
            raise DefinitionError('This needs a journal. Pass journal="runs.db" to the agent.')

    @property
    def after_id(self) -> str | None:
        return self._after.id if isinstance(self._after, Run) else self._after

    @property
    def identity(self) -> Identity:
        return Identity.of(self.caller)

    @property
    def digest(self) -> str:
        """A digest that identifies a repeat of this request. It is stored, so it must be the same in every release."""
        if self._settings.journal is None:
            return ""
        place = [self.after_id or self._history, *filter(None, [self.queues_in, self._untrusted])]
        return digest(as_blocks(self._given["content"]), *place)

    def require_same(self, stored: State) -> None:
        owner = Identity.of(stored.settings.caller)
        inherits_caller = self.caller is None and self._after is not None
        if self.digest != stored.started.request or not (inherits_caller or owner == self.identity):
            raise RunConflict(f"The run_id {self._id} is taken by a run with another prompt or caller.")
        if stored.started.agent and self._settings.name not in (None, stored.started.agent):
            raise RunConflict(f"The run_id {self._id} is taken by a run of the agent `{stored.started.agent}`.")

    def may_join(self, run: State, *, is_served: bool) -> bool:
        # A program that names the conversation, and has no agent of its own to speak of, means whichever works there.
        is_only_messenger = not (is_served or self._settings.name or self._settings.facts)
        return is_only_messenger or self._settings.owns(run)

    def end_among(self, found: State | None) -> State | None:
        if isinstance(self._after, Run):
            given = state_of(self._after)
            is_same = found is not None and _identity(found) == _identity(given)
            # A finished run can be continued even if it comes from another journal, or from none.
            if not is_same and not given.ended.is_resumable:
                return None
            found = found if is_same else None
        if found is None and self._after is not None:
            raise RunNotFound(f"There is no run {printable(str(self.after_id))} in the journal.")
        return self._continuable(found) if found else None

    def copied_run(self) -> State | None:
        return last_stored(state_of(self._after)) if isinstance(self._after, Run) else None

    def place_in_memory(self) -> tuple[MemoryStore, State | None]:
        """The store and the parent of a run that has no journal."""
        if not isinstance(self._after, Run):
            return MemoryStore(), None
        memory, parent = continue_in_memory(self._after)
        return memory, self._continuable(parent)

    def _continuable(self, parent: State) -> State:
        status = parent.ended.status
        if not self.queues_in:
            _same_caller(parent, self.caller)
        elif self._history:
            raise RunConflict(f"Conversation {self.queues_in} has begun, and history= is only for a new one.")
        if parent.started.is_queued:
            raise RunConflict(f"Run {parent.id} has not started, so it cannot be continued yet.")
        # With `conversation=`, our turn has come, so a last run that is still "running" has lost its process and can be
        # continued.
        if status in ("waiting", "running") and not self.queues_in:
            raise RunConflict(f"Run {parent.id} is still {status}. Resume or cancel it first.")
        return parent

    def opening(self, end: State | None, items: list[InboxItem]) -> tuple[str, Started]:
        """The new run's conversation id and first entry.

        `end` is None if the previous run is stored somewhere else. That run's history and doubts are then copied.
        """
        before, doubts = end, Doubts()
        if end is None and isinstance(self._after, Run):
            before, (items, doubts, _) = state_of(self._after), handover_of(self._after)
        if before:
            history, stored, inherited = inherit_from(before, items, self._policy, is_elsewhere=end is None)
        else:
            history, stored, inherited = self._history, [], Inherited()
        # A system prompt function is called later, once the run is held. Its result is stored only if it differs from
        # the inherited prompt.
        inherits_system = callable(self._system) or (self._system is None and "system" not in self._options)
        system = (before.settings.system_to_inherit if before else None) if inherits_system else self._system
        adjustments = self._quirks.adjustments(self._settings, before)
        asked = {"model": judged_as(self._policy.model, adjustments), "system": system}
        body: Json = {**asked, "messages": [*history, self._prompt]}
        # The settings and our own system prompt were checked when they were given, which may leave nothing to check.
        if before or history or asked["model"] != self._settings.model or not _is_plain_text(self._prompt["content"]):
            body = _mended(self._settings, body, self._id)
        from_outside = body["messages"][len(history) if before else 0 :]
        if not before and history:
            base = Checkpoint(tuple(sorted(secrets))) if (secrets := noted_secrets(history)) else None
            inherited = Inherited(base=base, loaded=loaded_in(body["messages"], self._settings.toolbox.reader))
        if self._history or not is_only_words(from_outside):
            seen = seen_in(from_outside, self._carried)
            doubts |= seen.doubts(self._policy.tools, self._settings.toolbox.fingerprints_of)
        started = Started(
            run_id=self._id,
            messages=as_opening(body["messages"], stored),
            system=body.get("system"),
            tool_choice=self._choice,
            limits=self._limits,
            caller=_same_caller(before, self.caller) if before and not self.queues_in else self.caller,
            policy=self._policy,
            doubts=doubts,
            container=before.replies.container if before else None,
            adjustments=adjustments,
            request=self.digest,
            after=before.id if before else None,
            has_deps=self._has_deps,
            inherited_sensitive=tuple(sorted(sensitive_fields(before, ""))) if before else (),
            footing=inherited,
            # A function given to `run` cannot be stored. Record None, so that a resumed run does not use the agent's
            # function instead.
            own=self._own
            | ({"params": without_credentials(self.params)} if self.params else {})
            | ({"system": None} if callable(self._options.get("system")) else {}),
            asks_system=callable(self._system),
            agent=self._settings.name,
            version=self._settings.version,
            untrusted=self._untrusted,
        )
        return self.queues_in or (before.position.conversation if before else random_id("conv")), started


def _identity(run: State) -> tuple[object, ...]:
    """Values that identify a run. Its id is not enough, since it can be reused after erasure or in another journal."""
    return run.started.request, Identity.of(run.settings.caller), run.position.conversation


def settings_of(state: State, agent: Settings, params: Json) -> Settings:
    """The agent's settings, with those that the run was given in their place. `params` are those of this request."""
    own = state.started.own
    if "params" in own:
        own = own | {"params": with_credentials(own["params"], [params, agent.params], state.id)}
    return agent.with_changes(**own)


def resumption(settings: Settings, caller: Caller | None, quirks: ModelQuirks, state: State) -> Resumed | None:
    """The entry that resumes a stored run with the current agent, or None if the run has nothing to do."""
    settings = settings.with_changes(**state.started.own)
    if not (entry := resuming(settings, _same_caller(state, caller), quirks, state)):
        return None
    if state.started.agent and settings.name not in (None, state.started.agent):
        raise RunConflict(
            f"Run {state.id} belongs to the agent `{state.started.agent}`, and this is `{settings.name}`."
        )
    settings.require_prices(state.started.limits)
    approved = (call for run in state.family for call in run.calls.approved_to_start)
    gone = {call.name: f"deny call {call.id}" for call in approved if not settings.toolbox.tool_for(state, call.id)}
    forced = (state.replies.choice or {}).get("name")
    if forced and all(tool.get("name") != forced for tool in settings.toolbox.definitions):
        gone[forced] = "cancel the run"
    for name, advice in gone.items():
        raise RunConflict(f"Run {state.id} must call `{name}`, which the agent no longer has. Restore it, or {advice}.")
    return entry


def resuming(settings: Settings, caller: Caller | None, quirks: ModelQuirks, state: State) -> Resumed | None:
    """The part of `resumption` that a sub-agent's run needs too."""
    # An approver can decide on a held call, but an external result has to come from outside.
    is_stuck = state.phase.name == "waiting" and (not settings.approver or state.pending[0].reason == "external")
    if not state.ended.is_resumable or is_stuck:
        return None
    return Resumed(caller=caller, policy=_policy(settings), adjustments=quirks.adjustments(settings, state))


def moving(settings: Settings, state: State, end: State) -> MovedToEnd:
    """The entry that moves an overtaken run to the end of its conversation."""
    settings = settings.with_changes(**state.started.own)
    history, stored, inherited = inherit_from(end, [], state.settings.policy)
    asked = {"model": judged_as(settings.model, state.settings.adjustments), "system": state.settings.system}
    body = _mended(settings, asked | {"messages": [*history, {"role": "user", "content": "."}]}, state.id)
    newest = end.settings.system_to_inherit
    return MovedToEnd(
        messages=as_parts(body["messages"][:-1], stored),
        footing=inherited,
        container=end.replies.container,
        system=None if newest == state.settings.system else newest or "",
    )


def _require_someone(settings: Settings, tools: Mapping[str, Spec], read_only: bool) -> None:
    """Raise if an agent without a journal has a tool that must wait, or needs an approver that is missing.

    Sub-agents' tools are checked too, because they use this agent's approver.
    """
    for name, tool in tools.items():
        is_read = tool.facts.effect == "read"
        if tool.rules.external:
            raise DefinitionError(f'Tool `{name}` is external, so its calls must wait. Pass journal="runs.db".')
        if tool.rules.approval and (is_read or not read_only) and not settings.approver:
            raise DefinitionError(
                f"Tool `{name}` asks for approval, and there is nobody to ask. Pass approver= or journal=."
            )
        if tool.inner:
            _require_someone(settings, tool.inner, read_only or is_read)


def _policy(settings: Settings) -> Policy:
    if not settings.journal:
        _require_someone(settings, settings.toolbox.tools, settings.read_only)
    return Policy(
        model=settings.model,
        tools=settings.facts,
        read_only=settings.read_only,
        stop_on_failure=settings.on_tool_error == "stop",
        inner_writes=settings.toolbox.inner_writes,
        has_screen=bool(settings.screens),
        notifies=settings.notify is not None,
        host=settings.host,
    )


def _same_caller(run: State, caller: Caller | None) -> Caller | None:
    """Raise unless `caller` owns the run. Returns `caller`, who has the current scopes, or else the stored one."""
    owner = run.settings.caller
    if caller is not None:
        require_type("caller", caller, Caller)
        if Identity.of(owner) != Identity.of(caller):
            raise RunConflict(f"Run {run.id} belongs to another caller.")
    return caller or owner


def _history(given: Any) -> tuple[list[Json], Seen | None]:
    if given is None:
        return [], None
    if isinstance(given, str | bytes | dict):
        raise DefinitionError(f"history must be a list of messages, not {type(given).__name__}.")
    if fault := declined(messages := list(given or ())):
        raise InvalidHistory([fault.finding()])
    return plain(messages), carried_by(messages)


def _prompt(given: Any) -> Json:
    content: Content = plain(given)
    content = [content] if isinstance(content, dict) else content
    if not isinstance(content, str | list):
        raise DefinitionError(f"The prompt must be text or a list of content blocks, not {type(given).__name__}.")
    blocks = as_blocks(content)
    if any(isinstance(block, dict) and "role" in block for block in blocks):
        raise DefinitionError("The prompt holds messages. Pass earlier messages as history=.")
    if all(isinstance(block, dict) and block.get("type") == "text" for block in blocks) and not text_of(blocks).strip():
        raise InvalidHistory([Finding("empty_message", "error", "prompt", "The prompt is empty.")])
    return {"role": "user", "content": content}


def _is_plain_text(content: Content) -> bool:
    return isinstance(content, str) and is_ordinary(text_block(content))


def _mended(settings: Settings, asked: Json, run_id: str) -> Json:
    body = settings.outline(asked["messages"]) | asked
    # Repair only for errors and reused ids. Blank text that the API itself sent must go back unchanged.
    codes = {found.code for found in check(body) if found.severity == "error" or found.code == "reused_call_id"}
    # Leave media limits to the loop, which fits images before its first request, in a thread and with room to spare.
    if codes <= LIMIT_CODES:
        return body
    repaired = repair(body)
    if errors := [found for found in repaired.remaining if found.severity == "error"]:
        # Report the findings in the original history, since the caller can follow those paths.
        codes = {found.code for found in errors}
        raise InvalidHistory([found for found in check(body) if found.code in codes] or errors)
    if repaired.changes:
        log_repair(run_id, repaired.changes)
    return repaired.value

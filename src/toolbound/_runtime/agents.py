"""`AsyncAgent` and `Agent`: the same runner, awaited or waited for."""

import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, Generic, Literal, Self, Unpack

from toolbound._core.errors import DefinitionError
from toolbound._core.state import State
from toolbound._core.values import Caller, Limits, Status
from toolbound._journal import open_store
from toolbound._journal.database import blocking
from toolbound._model.clients import is_async
from toolbound._pricing.prices import GivenPrices, Prices
from toolbound._runtime.log import log_long_timeouts
from toolbound._runtime.on_event import OnEvent
from toolbound._runtime.portal import Portal
from toolbound._runtime.rehearsal.rehearsing import Rehearser, Sources
from toolbound._runtime.rehearsal.report import Rehearsal
from toolbound._runtime.run import OutputT, Run
from toolbound._runtime.runner import Runner
from toolbound._runtime.settings import (
    Approver,
    CheckFunction,
    ContextFunction,
    Notify,
    ScreenFunction,
    Settings,
    System,
    ToolChoice,
    system_prompt,
)
from toolbound._runtime.start import Prompt, RunOptions
from toolbound._runtime.stored import Conversation, StoredRuns
from toolbound._runtime.streams import AsyncStream, Stream
from toolbound._threads import unwrapping
from toolbound._tools.output import Output
from toolbound._tools.spec import SubAgentOptions
from toolbound._tools.tool import Tool
from toolbound._tools.toolbox import Toolbox
from toolbound.history._values import plain


class BaseAgent(Generic[OutputT]):
    _is_async: ClassVar[bool]

    def __init__(
        self,
        model: str,
        tools: Iterable[object] = (),
        *,
        client: Any = None,
        system: System = None,
        max_tokens: int = 16_000,
        tool_choice: ToolChoice = None,
        thinking: Mapping[str, Any] | None = None,
        output: type[OutputT] | None = None,
        cache: bool = True,
        compaction: Literal["summarize", "trim"] | None = "summarize",
        params: Mapping[str, Any] | None = None,
        limits: Limits = Limits(),  # noqa: B008 (frozen)
        prices: GivenPrices | None = None,
        read_only: bool = False,
        on_tool_error: Literal["report", "stop"] = "report",
        approver: Approver | None = None,
        on_event: OnEvent | None = None,
        journal: str | os.PathLike[str] | None = None,
        fallback: str | Iterable[str] = (),
        thread_cleanup: Callable[[], object] | None = None,
        name: str | None = None,
        version: str | None = None,
        check: Iterable[str | CheckFunction] | str | CheckFunction = ("claims", "freshness"),
        screen: ScreenFunction | None = None,
        context: ContextFunction | None = None,
        search: bool | None = None,
        notify: Notify | None = None,
        console_url: str | None = None,
    ) -> None:
        """Set up an agent. A setting that cannot work raises `DefinitionError` here, before any request.

        Args:
            model: The model's name, such as `"claude-opus-5-5"`.
            tools: What the model may call: `@tool` functions, plain functions, the SDK's `@beta_tool` functions, and
                the dicts that define server tools.
            client: An `anthropic` client: a sync one for `Agent`, an async one for `AsyncAgent`. Its `max_retries` sets
                how often a request is retried. Without a client, the agent reads the key and base URL from the
                environment, and sends requests without the SDK where it can. A stream is retried after 300 seconds
                without an event, or after the client's read timeout if you set one. `x-should-retry` is obeyed.
            system: The system prompt, as text or blocks. It can also be a sync or async function `(ctx)` that returns
                the prompt for a caller. The function is called once for each run. If it raises, the run stops as
                `api_error` with the type `setup_error`.
            max_tokens: The most tokens in one reply. Above 21,333 the reply is streamed, even for `run`.
            tool_choice: `"auto"`, `"any"`, `"none"`, a tool's name, or the API's `tool_choice` object. That object can
                set `disable_parallel_tool_use`. Forcing a tool that the caller cannot see is a `setup_error`.
            thinking: The API's `thinking` object.
            output: The type of the answer, such as a pydantic model. The parsed answer is in `run.output`. Recursive
                types, tuples and dicts with free keys are not supported.
            cache: Whether to mark each request for prompt caching.
            compaction: How to shorten a history that nears the model's context window. `"summarize"` replaces the older
                turns with a summary, and `"trim"` drops them. With `None`, a request that is too long stops its run as
                `api_error`.
            params: Any other field of the request, and `betas`.
            limits: The `Limits` of each run.
            prices: Your own prices in place of the list prices, in US dollars for a million tokens: `{"model":
                {"input": 3, "output": 15}}`. `input` and `output` are required, and may be 0. `cache_read` and
                `cache_write` default to the share of `input` that they have in the model's list prices, or else to 0.1
                and 1.25. `cache_write` is for 5 minutes, and an hour costs 1.6 times as much. The key is the model's
                name in the request or the reply. A Claude name without a date also covers the dated ones.
            read_only: Whether to refuse every tool that is not declared as a read.
            on_tool_error: What to do when a tool runs and fails. `"report"` tells the model, and `"stop"` ends the run.
                A call that was refused is reported to the model in both cases.
            approver: A sync or async function `(ctx, call)` that decides on each call that needs approval. It returns
                `True` to run the call, `"remember"` to do so as `approve` does with `remember`, or a dict to run the
                call with that input. Any other value denies the call. Without an approver, the run waits if there is a
                journal, and otherwise the call is denied. If its edit is refused, it is asked again, until it repeats
                an edit or has made five.
            on_event: A sync or async function `(ctx, event)` that receives the events of every run, except text and
                thinking. It cannot change the run. If it raises, the exception is logged. A run does not wait for it
                between steps, but waits for the last events, up to its deadline, before it returns. A decision gives no
                event until the run is resumed.
            journal: The path of a SQLite file, or a PostgreSQL URL. Every run is recorded there, so it can wait for
                approval and survive a crash. Without a journal, nothing is kept after a run returns.
            fallback: The models to try, in order, when a request still fails after its retries with a 429, a 5xx or an
                overload. A thinking mode, `effort` or `speed` that such a model lacks is left out, and `max_tokens` is
                lowered to its maximum. One that cannot produce `output` raises `DefinitionError`.
            thread_cleanup: Called after each sync tool, and each other sync function of yours, in the thread that ran
                it. Use it to close per-thread database connections, as with Django's `connections.close_all`.
            name: Tells this agent from others that share its journal. It is stored with each run, and a service or a
                worker takes up only its own agent's runs. Without a name, those are the runs with which it shares a
                tool. A run that none takes up stops as `api_error` once it has held up its conversation for 30 seconds.
            version: The release of your agent, such as a commit. It is stored with each run, for lists and statistics.
            check: What an answer must pass: names of the checks of `Run.verify`, and sync or async functions `(ctx,
                run)` that return `None` or an objection, with the draft in `run.last_text`. An answer that fails goes
                back to the model once, and a second stops the run as `unverified`. `()` checks nothing. A function that
                raises, or takes over 30 seconds, stops the run with the error type `check_error`. With a function, a
                stream shows no thinking, and no text beside a call.
            screen: A sync or async function `(ctx, text)` that returns the text to use. It gets each prompt and result
                before that is stored or sent. `PermissionDenied` refuses a prompt, and withholds a result. If it fails
                or takes over 30 seconds, a result is withheld too, and a prompt raises `DefinitionError`. Data comes as
                its JSON. It also gets the text that you give to `respond`, `settle` and `deny`, with `ctx.deps` as
                `None`.
            context: A sync or async function `(ctx)` that returns text for the model, such as today's date. It goes
                with each prompt, and keeps the prompt cache. It is stored with the run. If it fails, the run stops with
                a `setup_error`, and can be resumed.
            search: Whether the model gets `search_tools` and only the tools with `defer_loading=False`, and loads the
                others as it needs them. By default it does if the definitions have more than about 20,000 tokens,
                unless you give it a search tool of your own.
            notify: A sync or async function `(notice)` that is told when a call starts to wait, a write stays unknown,
                or the API stops a run. It gets a masked dict at least once, and has 30 seconds. If it raises, it is
                tried again after 1 second, and then at doubling pauses of up to 5 minutes. It needs a journal. A
                process that ends gives its last notices 5 seconds, and leaves the rest to the next. What already waited
                when you added `notify` gets no notice.
            console_url: Where people reach the console, for a notice's `link`. Without it, that is only a path.
        """
        if client is not None and (
            isinstance(client, type) or not hasattr(client, "post") or is_async(client) != self._is_async
        ):
            wanted = "an async client, such as AsyncAnthropic" if self._is_async else "a sync client, such as Anthropic"
            raise DefinitionError(f"{type(self).__name__} needs {wanted}, and got {type(client).__name__}.")
        settings = Settings(
            model=model,
            toolbox=Toolbox(tools, search=search),
            client=client,
            system=system_prompt(system),
            max_tokens=max_tokens,
            tool_choice=plain(tool_choice),
            thinking=plain(thinking),
            output=None if output is None else Output(output),
            cache=cache,
            compaction=compaction,
            params=plain(params or {}),
            limits=limits,
            prices=Prices(prices),
            read_only=read_only,
            on_tool_error=on_tool_error,
            approver=approver,
            on_event=on_event,
            journal=None if journal is None else open_store(journal),
            fallback=tuple(fallback)
            if isinstance(fallback, Iterable) and not isinstance(fallback, str)
            else (fallback,),
            thread_cleanup=thread_cleanup,
            name=name,
            version=version,
            checks=tuple(check) if isinstance(check, Iterable) and not isinstance(check, str) else (check,),
            screens=() if screen is None else (screen,),
            context=context,
            notify=notify,
            console_url=console_url,
        )
        log_long_timeouts(settings.toolbox, limits.seconds)
        self._use(settings)

    def as_tool(self, name: str, description: str, **options: Unpack[SubAgentOptions]) -> Tool:
        """Make this agent a tool of another agent, the parent. The parent sends it a prompt and gets its answer.

        This agent then works inside the parent's run. It uses the parent's caller, `deps`, journal, approver and
        `notify`, and stays within the parent's limits.

        It uses the parent's client and prices unless it has its own, and is read-only if either agent is. Its rounds
        are counted separately. Rates and caps are shared by tool name. Agents nest five deep, and a deeper call is
        denied as `too_deep`.

        Args:
            name: The tool's name, as the parent's model sees it.
            description: What this agent can do, for the parent's model.
            **options: The options of `tool`, except `external`, `retries`, `retry_on`, `trust`, `caps` and
                `reconcile`, which belong on this agent's own tools. The tool is a read if all of this agent's tools
                are reads, and `effect="read"` runs this agent in read-only mode. `timeout` limits this agent's working
                time, and has no default.
        """
        return self._runner.as_tool({**options, "name": name, "description": description})

    async def _rehearse(self, runs: Sources, tries: int, deps: object, live_reads: bool) -> Rehearsal:
        async def deps_for(caller: Caller | None) -> object:
            return deps

        return await Rehearser(self._runner, deps_for, tries, live_reads).rehearse(runs)

    def _use(self, settings: Settings) -> None:
        self._runner = Runner(settings)
        self._stored = StoredRuns(self._runner)
        # The portal starts no thread until a sync call needs one.
        self._portal = Portal(self._runner.close)
        weakref.finalize(self, self._portal.close, wait=False).atexit = False


async def _next_run(runs: AsyncIterator[Run]) -> Run | None:
    return await anext(runs, None)


def runner_of(agent: BaseAgent[Any]) -> Runner:
    return agent._runner  # noqa: SLF001 (the way in for the rest of toolbound)


def with_settings(agent: BaseAgent[Any], settings: Settings) -> None:
    """Change the settings of an agent that has not run yet. This is in place, so the application sees it too."""
    agent._use(settings)  # noqa: SLF001 (likewise)


class AsyncAgent(BaseAgent[OutputT]):
    """Runs Claude's tool loop on asyncio. It takes the same arguments as `Agent`, and has the same methods.

    Use it with `async with`, or await `close` when you are done.
    """

    _is_async = True

    async def run(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Run[OutputT]:
        """Like `Agent.run`. If you cancel the task, a write that has started may finish first, up to its timeout."""
        with unwrapping():
            return await self._runner.run(prompt, options)

    def stream(self, prompt: Prompt, **options: Unpack[RunOptions]) -> AsyncStream[OutputT]:
        """Like `Agent.stream`, but returns an `AsyncStream`. Use it with `async with`, and do not await it."""
        return AsyncStream(partial(self._runner.start, prompt, options))

    async def get(self, run_id: str) -> Run[OutputT]:
        """Like `Agent.get`: read a stored run."""
        return await self._stored.get(run_id)

    async def conversation(self, id: str) -> Conversation[OutputT]:
        """Like `Agent.conversation`: read a stored conversation."""
        return await self._stored.conversation(id)

    def runs(
        self,
        *,
        caller: Caller | str | None = None,
        status: Status | None = None,
        conversation: str | None = None,
        unsettled: bool = False,
    ) -> AsyncIterator[Run[OutputT]]:
        """Like `Agent.runs`: list the stored runs. Use it with `async for`, and do not await it."""
        return self._stored.runs(self._stored.selection(caller, status, conversation, unsettled))

    async def forget(
        self, *, conversation: str | None = None, caller: Caller | str | None = None, force: bool = False
    ) -> int:
        """Like `Agent.forget`: erase conversations."""
        return await self._stored.forget(conversation, caller, force)

    async def resume(self, run_id: str, *, deps: Any = None, caller: Caller | None = None) -> Run[OutputT]:
        """Like `Agent.resume`: continue a stored run."""
        with unwrapping():
            return await self._runner.resume(run_id, deps, caller)

    async def approve(
        self, run_id: str, call_id: str, *, by: str, input: Mapping[str, Any] | None = None, remember: bool = False
    ) -> Run[OutputT]:
        """Like `Agent.approve`: approve a call that waits."""
        approving = self._stored.decisions.approve(run_id, call_id, by=by, input=input, remember=remember)
        return await self._stored.changed(approving)

    async def deny(self, run_id: str, call_id: str, *, by: str, reason: str | None = None) -> Run[OutputT]:
        """Like `Agent.deny`: refuse a call that waits."""
        return await self._stored.changed(self._stored.decisions.deny(run_id, call_id, by=by, reason=reason))

    async def respond(self, run_id: str, call_id: str, result: Any, *, by: str, is_error: bool = False) -> Run[OutputT]:
        """Like `Agent.respond`: give an external call its result."""
        return await self._stored.changed(
            self._stored.decisions.respond(run_id, call_id, result, by=by, is_error=is_error)
        )

    async def settle(self, run_id: str, call_id: str, *, happened: bool, by: str, result: Any = None) -> Run[OutputT]:
        """Like `Agent.settle`: record whether an `unknown` write happened."""
        settling = self._stored.decisions.settle(run_id, call_id, happened=happened, by=by, result=result)
        return await self._stored.changed(settling)

    async def cancel(self, run_id: str) -> Run[OutputT]:
        """Like `Agent.cancel`: end a stored run."""
        return await self._stored.cancel(run_id)

    async def rehearse(self, runs: Sources, *, tries: int = 1, deps: Any = None, live_reads: bool = False) -> Rehearsal:
        """Like `Agent.rehearse`: try this agent on stored runs. They may also come from an async iterator."""
        with unwrapping():
            return await self._rehearse(runs, tries, deps, live_reads)

    async def close(self) -> None:
        """Like `Agent.close`: cancel the runs in progress, and release what the agent has opened."""
        await self._runner.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class Agent(BaseAgent[OutputT]):
    """Runs Claude's tool loop for sync code: it asks the model, runs the tools, and repeats until there is an answer.

    An agent holds settings and no conversation, so all the threads of a process can share one. It takes both sync and
    async tools. It works inside a running event loop, and after a fork. As a context manager, it closes itself.

    The methods that read or change stored runs need a `journal`. They raise `RunNotFound` for an unknown id.
    """

    _is_async = False

    def run(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Run[OutputT]:
        """Send a prompt, and run the tools that the model calls until the run is answered, stops or has to wait.

        It returns a `Run` in all three cases, so look at `run.status`. A limit or an API failure does not raise.

        Args:
            prompt: The user's message, as text or content blocks.
            conversation: The id of a stored conversation to start or continue. It has 1 to 200 printable characters,
                and needs a journal. By default the run starts a conversation with a random id.
            if_busy: What to do while another run works in that conversation. `"queue"`, the default, waits and starts
                in order of arrival. `"refuse"` raises `RunConflict` and stores nothing. `"join"` gives the prompt to
                the working run, and returns that run when it ends or waits.
            after: An earlier `Run`, or the id of a stored one. The new run continues from there, with the same caller,
                and with the same system prompt if the agent has none. If the earlier run is not the last of its
                conversation, the new run starts a branch. A `Run` object works without a journal.
            history: Earlier messages that you keep yourself, as dicts or SDK objects. If they are invalid, a copy is
                repaired and a warning is logged. A fault that cannot be repaired raises `InvalidHistory`. It can start
                a `conversation`, but not continue one.
            caller: The `Caller` for whom the run acts. By default there is none.
            deps: Anything that your tools need, such as a database pool. They find it in `ctx.deps`. It is not stored.
            run_id: The run's id, random by default. Idempotency keys derive from it, so use one id for each request.
                With a journal, a known id returns or resumes that run, and does no work twice.
            untrusted: Whether the prompt holds text by outsiders, such as an email. It then counts as untrusted
                content, and as no source for `trust`. Such a prompt never joins a working run, and queues instead.
            model: Replaces the agent's `model` for this run.
            params: Replaces the agent's `params` for this run. They are stored with it, except for credentials, which a
                resumed run takes from its agent's `params`.
            system: Replaces the agent's `system` for this run. A function is not stored: if the run stops before it has
                returned, call `run` again with the same `run_id`.
            tool_choice: Replaces the agent's `tool_choice` for this run.
            limits: Replaces the agent's `limits` for this run.
        """
        return self._portal.thread.call(self._runner.run, prompt, options)

    def stream(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Stream[OutputT]:
        """Like `Agent.run`, with the same arguments, but returns a `Stream` of the run's events. Use it in `with`."""
        # The lambda keeps the agent alive. If the agent were garbage collected, the stream's event loop would stop.
        return Stream(lambda events: self._runner.start(prompt, options, events), self._portal)

    def get(self, run_id: str) -> Run[OutputT]:
        """Read a stored run as it is now.

        Args:
            run_id: The run's id.
        """
        return blocking(self._stored.get(run_id))

    def conversation(self, id: str) -> Conversation[OutputT]:
        """Read a stored conversation, with all its runs.

        Args:
            id: The conversation's id.
        """
        return blocking(self._stored.conversation(id))

    def runs(
        self,
        *,
        caller: Caller | str | None = None,
        status: Status | None = None,
        conversation: str | None = None,
        unsettled: bool = False,
    ) -> Iterator[Run[OutputT]]:
        """Iterate over the stored runs, newest first. They are read 200 at a time.

        Args:
            caller: Only this caller's runs. For a caller without a tenant, the id is enough.
            status: Only runs with this status, such as `"waiting"`.
            conversation: Only the runs of this conversation.
            unsettled: Only runs that have a write whose outcome is `unknown`, or whose process died while making it.
        """
        runs = self._stored.runs(self._stored.selection(caller, status, conversation, unsettled))
        return iter(lambda: blocking(_next_run(runs)), None)

    def forget(
        self, *, conversation: str | None = None, caller: Caller | str | None = None, force: bool = False
    ) -> int:
        """Erase whole conversations from the journal, and return the number of runs erased.

        Waiting runs are erased too. A running run starts no more writes, and raises `RunNotFound` at its next step.
        While a write is running or unsettled, this raises `RunConflict`, since the journal is its only record.

        Args:
            conversation: The id of one conversation to erase.
            caller: Erase all of this caller's conversations instead, and their notes in this agent's memory tools. A
                bare id, or a `Caller` without a tenant, never matches the runs of a tenant.
            force: Erase the record of such a write too.
        """
        if caller is not None and self._stored.keeps_notes:
            return self._portal.thread.call(self._stored.forget, conversation, caller, force)
        return blocking(self._stored.forget(conversation, caller, force))

    def resume(self, run_id: str, *, deps: Any = None, caller: Caller | None = None) -> Run[OutputT]:
        """Continue a stored run that was waiting, lost its process, or stopped as `api_error`.

        Any other run is returned unchanged. If a live process is working on the run, this raises `RunConflict`.

        It also raises that if the tool of an approved call is gone: restore the tool, or deny the call.

        A call that has killed its process three times, or more if its tool has more `retries`, fails as `interrupted`.
        If the process keeps dying outside a call, the run stops with the error type `worker_error`.

        Args:
            run_id: The run's id.
            deps: What the tools find in `ctx.deps`. It is not stored, so pass it again. If the run had `deps` and gets
                none, this raises `DefinitionError` and changes nothing.
            caller: The run's own caller, with the scopes that they have today. By default the stored caller is used.
        """
        return self._portal.thread.call(self._runner.resume, run_id, deps, caller)

    def approve(
        self, run_id: str, call_id: str, *, by: str, input: Mapping[str, Any] | None = None, remember: bool = False
    ) -> Run[OutputT]:
        """Approve a call that waits, and return the run. The call runs when you `resume` the run.

        If a process is at work on another call of the run, it goes on with the decision, and no `resume` is needed.
        The same holds for `deny` and `respond`.

        A call can be decided only once. A second decision raises `RunConflict`. If this agent's tools show that the
        call cannot run, because its tool is gone or its input does not fit, this raises `DefinitionError` and the call
        keeps waiting.

        Args:
            run_id: The run's id.
            call_id: The id of a call in `run.pending`.
            by: Who decided. It is recorded, and not checked.
            input: The whole input to use in place of the model's. If `authorize` refuses it when the run is resumed,
                the call waits again, with a `cause`.
            remember: Also let this tool's later calls in this conversation run despite untrusted content. Calls that
                already wait still need their own decisions.
        """
        approving = self._stored.decisions.approve(run_id, call_id, by=by, input=input, remember=remember)
        return blocking(self._stored.changed(approving))

    def deny(self, run_id: str, call_id: str, *, by: str, reason: str | None = None) -> Run[OutputT]:
        """Refuse a call that waits, and return the run. The model is told when you `resume` the run.

        Args:
            run_id: The run's id.
            call_id: The id of a call in `run.pending`.
            by: Who decided. It is recorded, and not checked.
            reason: An explanation for the model.
        """
        return self._with_text(self._stored.decisions.deny(run_id, call_id, by=by, reason=reason))

    def respond(self, run_id: str, call_id: str, result: Any, *, by: str, is_error: bool = False) -> Run[OutputT]:
        """Give the call of an external tool its result, or answer a call's `question`. Then `resume` the run.

        Args:
            run_id: The run's id.
            call_id: The id of a call in `run.pending` whose reason is `"external"`. It takes a result only once.
            result: Anything that a tool may return. For a question, a dict that fits its schema.
            by: Who gave the result.
            is_error: Whether the result describes a failure. It declines a question.
        """
        responding = self._stored.decisions.respond(run_id, call_id, result, by=by, is_error=is_error)
        return self._with_text(responding)

    def settle(self, run_id: str, call_id: str, *, happened: bool, by: str, result: Any = None) -> Run[OutputT]:
        """Record whether a write with the outcome `unknown` really happened, and return the run.

        The model is told in the conversation's next request. While a process works on the run, this raises
        `RunConflict`.

        Args:
            run_id: The run's id.
            call_id: The id of the unknown call.
            happened: `True` makes the outcome `ok`, and `False` makes it `failed`.
            by: Who found out.
            result: What to tell the model, such as the number of the order that was placed.
        """
        settling = self._stored.decisions.settle(run_id, call_id, happened=happened, by=by, result=result)
        return self._with_text(settling)

    def _with_text(self, change: Awaitable[State]) -> Run[OutputT]:
        """Make a change that brings text for the model. A screen needs an event loop."""
        if self._runner.settings.has_screen:
            return self._portal.thread.call(self._stored.changed, change)
        return blocking(self._stored.changed(change))

    def cancel(self, run_id: str) -> Run[OutputT]:
        """End a stored run for good, and return it.

        If some process is working on the run, it starts no more writes and stops a moment later.

        Args:
            run_id: The run's id.
        """
        return blocking(self._stored.cancel(run_id))

    def rehearse(self, runs: Sources, *, tries: int = 1, deps: Any = None, live_reads: bool = False) -> Rehearsal:
        """Give this agent the prompts of stored runs, each with its caller and earlier history, and compare the writes.

        The model is really asked, and the guard and the checks really run. Results and decisions come from the record.
        No write runs, nobody is told, no journal changes, and no rate or cap is used up.

        Args:
            runs: Stored `Run`s, such as `old.runs()` gives, or the paths of case files.
            tries: How often to play each, since models vary.
            deps: What the guard's functions, and live reads, find in `ctx.deps`.
            live_reads: Whether a read without a recorded result really runs. Otherwise the model is told that it has
                none.
        """
        return self._portal.thread.call(self._rehearse, runs, tries, deps, live_reads)

    def close(self) -> None:
        """Cancel the runs in progress, and release what the agent has opened. A short script need not call this."""
        self._portal.close(wait=True)
        self._runner.notifier.close()
        if self._runner.settings.journal:
            self._runner.settings.journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

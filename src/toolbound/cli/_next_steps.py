"""What a stored run needs from a person, and the commands that give it."""

import shlex

from toolbound._audit import behind_reasons, besides_input, for_approver, moment
from toolbound._audit.lines import REMEMBERED
from toolbound._audit.masking import masked
from toolbound._audit.questions import parts_of
from toolbound._audit.reasons import caps_and_sources, in_words
from toolbound._core.state import State
from toolbound._core.text import printable_json
from toolbound._core.values import Call, Json


def open_ends(run: State) -> Json:
    """The fields that a run's JSON adds to its overview: when it expires, and its unsettled writes."""
    expires = run.expires
    return {"expires": expires and moment(expires), "unsettled": [call.id for call in run.unsettled]}


def before_deciding(run: State, call: Call) -> list[str]:
    """Lines to print with a waiting call's input: the values that its function will get, and why it waits."""
    shown = for_approver(run, call)
    more, lines = besides_input(shown), []
    if "arguments" in more:
        lines.append(f"  Its function will get {printable_json(more['arguments'])}")
    if "cause" in more:
        lines.append(f"  It waits again: {_on_one_line(more['cause'])}")
    if call.reason != "external":
        lines.append(f"  This needs approval: {in_words(call.reasons)}.")
        lines += ["  This run's prompt is untrusted."] if run.started.untrusted else []
    return lines + [f"    {label}: {text}" for label, text in caps_and_sources(behind_reasons(shown))]


def next_steps(run: State) -> list[str]:
    """Lines to print. The journal is not spelled out, since its URL may hold a password."""
    steps = []
    for call in run.unsettled:
        settle = _command("settle", run.id, call.id)
        steps.append(f"Find out whether {call.name} took effect, then: {settle} --happened (or --not-happened)")
    if run.ended.status in ("waiting", "running"):
        for call in run.pending:
            by = f" by {moment(until)}" if (until := run.calls_with(call.id).until.get(call.id)) else ""
            if call.question:
                respond = _command("respond", run.id, call.id) + (" JSON" if call.question["schema"] else "")
                steps.append(f"Answer {call.name}{by}: {respond} (or --decline)")
                steps += [f"  {label}: {_on_one_line(text)}" for label, text in parts_of(masked(run, call).question)]
            elif call.reason == "external":
                steps.append(f"Give {call.name} its result{by}: {_command('respond', run.id, call.id)} RESULT")
            else:
                steps.append(f"Decide on {call.name}{by}: {_command('approve', run.id, call.id)} (or deny)")
                steps += before_deciding(run, call)
                if "untrusted_content" in call.reasons:
                    steps.append(f"  With --remember, {REMEMBERED}.")
    if run.ended.status == "waiting":
        same = "--tools or --agent" + ", and --base-url" * bool(run.settings.policy.host)
        steps.append(f"Go on, with the same {same}: {_command('resume', run.id)}")
    return ["Next, with the same --journal:", *(f"  {step}" for step in steps)] if steps else []


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


def _command(name: str, *ids: str) -> str:
    # Quote the ids. The command will be pasted into a shell, and a call's id comes from the endpoint.
    return shlex.join(["toolbound", "runs", name, *ids])

"""A run's calls as they may be shown: without secrets and sensitive fields."""

from dataclasses import replace

from toolbound._core.state import State
from toolbound._core.values import Call
from toolbound._tools.redaction import MASK, hidden_values, mask


def sensitive_fields(state: State, call: Call) -> set[str]:
    # A misspelt tool's input is as sensitive as the real one's.
    tools = [state.facts(call)] if call.name in state.policy.tools else state.policy.tools.values()
    return {field for facts in tools for field in facts.sensitive}


def secrets_in(state: State, call: Call) -> set[str]:
    return set(hidden_values([call.input, call.result], sensitive_fields(state, call)))


def masked(state: State, call: Call) -> Call:
    sensitive, known = sensitive_fields(state, call), secrets_in(state, call)
    # Fields cannot be told apart in input that did not parse.
    shown = {"INVALID_JSON": MASK} if "INVALID_JSON" in call.input else mask(call.input, sensitive, known)
    return replace(call, input=shown, result=mask(call.result, sensitive, known))

"""Check, repair and trim any Claude history, whether or not toolbound's loop made it."""

from toolbound.history._check import check
from toolbound.history._findings import Change, Finding, Repair
from toolbound.history._repair import repair
from toolbound.history._trim import estimate_tokens, trim

__all__ = ["Change", "Finding", "Repair", "check", "estimate_tokens", "repair", "trim"]

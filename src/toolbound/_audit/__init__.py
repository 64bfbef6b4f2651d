"""Shows and checks what a run did. Whatever it shows is masked."""

from toolbound._audit.edits import unmasked
from toolbound._audit.masking import Masker, for_approver
from toolbound._audit.page import fragment
from toolbound._audit.timeline import (
    behind_reasons,
    besides_input,
    call_view,
    for_user,
    moment,
    overview,
    steps,
    timeline,
)

__all__ = [
    "Masker",
    "behind_reasons",
    "besides_input",
    "call_view",
    "for_approver",
    "for_user",
    "fragment",
    "moment",
    "overview",
    "steps",
    "timeline",
    "unmasked",
]

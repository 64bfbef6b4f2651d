"""Whether a claim gives another amount than its write had. When in doubt, it does not."""

from collections.abc import Iterator
from decimal import Decimal

from toolbound._answers.figures import Evidence, Figure, figures
from toolbound._answers.grounds import PastCall
from toolbound._answers.sentences import Claim, has, pattern

_FIELD = r"amount|(?<![a-z])(?:total|sum|cents)(?![a-z])|金额"
_NUMBER = r"\d[\d,]{0,20}+(?:\.\d{1,4})?+"
_MONEY = rf"(?:[$€£¥￥] ?{_NUMBER}|{_NUMBER} ?(?:dollars?|euros?|pounds?|yuan|USD|EUR|GBP|CNY|RMB|美?元|块))(?![a-z万])"
# A bare number may count something, so it has to end the clause.
_AMOUNT = rf"{_MONEY}|{_NUMBER}(?=[.!。！]?$| (?:to|back)\b)"
_NOUN = "refund|payment|transfer|charge|credit"
# Only where the amount is what was moved. In "your $200 order" it is not.
_STATED = (
    rf"(?:{{verb}})(?: you| back| a total of|了|金额|共计?|[为是:：])*+ ?({_AMOUNT})"
    rf"|\b(?:{_NOUN}) of ({_MONEY})|({_MONEY}) (?:{_NOUN})\b|^(?:the |a total of )?({_MONEY}) ?(?:has|have|was|is|已)"
)
_MOST_CHARACTERS = 4000


def misstates_amount(claim: Claim, answer: str, writes: list[PastCall], seen: list[PastCall]) -> bool:
    """`writes` are all that were made and may be meant. The figures of the calls in `seen` may be meant too."""
    action = claim.action
    if action.name not in ("refund", "pay"):
        return False
    each_writes = [list(_amounts_in(write.input)) for write in writes]
    # Without an amount in its input, a write has moved what the backend chose.
    if not all(each_writes) or any(len(step.result) > _MOST_CHARACTERS for step in seen):
        return False
    found = pattern(_STATED.replace("{verb}", f"{action.english}|{action.chinese}")).finditer(claim.clause)
    if not (stated := [figure for match in found for figure in _numbers(match[match.lastindex or 0])]):
        return False
    made = [amount for amounts in each_writes for amount in amounts]
    totals = [sum(made[start:], Decimal(0)) for start in range(len(made))]
    times = [one * other for write in writes for one in _amounts_in(write.input) for other in _counts_in(write.input)]
    right = _with_cents([*made, *totals, *times])
    # An answer that has the right figure too is explaining it, as with a fee or another currency.
    if any(map(Evidence(right).supports, _numbers(answer))):
        return False
    given = [*(step.result for step in seen), *(write.input for write in writes)]
    evidence = Evidence(given)
    return not any(evidence.supports(each) for figure in stated for each in (figure, *_other_forms(figure)))


def _numbers(text: str) -> list[Figure]:
    return [figure for figure in figures(text, in_answer=True) if figure.value is not None]


def _with_cents(amounts: list[Decimal]) -> list[float]:
    return [float(each) for amount in amounts for each in (amount, amount / 100)]


def _other_forms(figure: Figure) -> list[Figure]:
    """A result may hold an amount in cents, or as a debit."""
    value = figure.value or Decimal(0)
    return [figure._replace(value=value * factor) for factor in (-1, 100, -100)]


def _amounts_in(value: object, is_amount: bool = False) -> Iterator[Decimal]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _amounts_in(item, is_amount or has(_FIELD, name))
    elif isinstance(value, list):
        for item in value:
            yield from _amounts_in(item, is_amount)
    elif is_amount:
        yield from (abs(figure.value) for figure in figures(str(value)) if figure.value)


def _counts_in(given: object) -> list[int]:
    fields = given.items() if isinstance(given, dict) else ()
    return [item for name, item in fields if type(item) is int and not has(_FIELD, name)]

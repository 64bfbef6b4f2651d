"""Whether a claim gives another amount than its write had. When in doubt, it does not."""

from decimal import Decimal

from toolbound._answers.figures import Evidence, Figure, figures
from toolbound._answers.grounds import PastCall
from toolbound._answers.sentences import Claim, has, pattern
from toolbound._core.text import to_json

_FIELD = r"^(?:(?:refund|payment|transfer|charge|total)_?)?(?:amount|total|sum|cents)(?:_?(?:in_)?cents|_usd)?$|^金额$"
_NAMES_A_RECORD = r"id$|order|invoice|account|card|number|reason|note|memo|^to$"
_BEARS_ON_AMOUNT = r"amount|unit|percent"
_CURRENCIES = {"USD": r"\$|dollar|美元", "EUR": "€|euro", "GBP": "£|pound", "CNY": "[¥￥块]|yuan|RMB|(?<![美欧日港])元"}
_NUMBER = r"\d{1,20}+(?:,\d{3})*+(?:\.\d{1,4})?+"
_UNIT = "dollars?|euros?|pounds?|yuan|USD|EUR|GBP|CNY|RMB|美?元|块"
# More digits mean another notation, as in "€1.250,00" and "19块5".
_MONEY = rf"(?:[$€£¥￥] ?{_NUMBER}|(?<![\d,.]){_NUMBER} ?(?:{_UNIT}))(?![a-z万]|[ ,.]?\d| (?:thousand|[mb]illion))"
# A bare number may count something, so it has to end the clause.
_AMOUNT = rf"{_MONEY}|{_NUMBER}(?=[.!。！]?$| (?:to|back)\b)"
_NOUNS = {"refund": "refund", "pay": "payment|transfer|charge"}
# Only where the amount is what was moved. In "your $200 order" it is not.
_STATED = (
    rf"(?:{{verb}})(?: you| back| a total of|了|金额|共计?|[为是:：])*+ ?({_AMOUNT})"
    rf"|\b(?:{{noun}}) of ({_MONEY})|({_MONEY}) (?:{{noun}})\b|^(?:the |a total of )?({_MONEY}) ?(?:has|have|was|is|已)"
)
# The figure is worked out from the write's, or is of another time.
_QUALIFIED = (
    r"\b(?:each|per|apiece|a (?:week|month|year)|includ\w+|plus|minus|fees?|tax|rate|cents|last|earlier|previous\w*)\b"
    r"|每|含|扣除|手续费|税|汇率|约|折合|上个?[次月周]|之前|此前"
)
_HAS_A_REST = r"\b(?:the rest|remain\w+)\b|其余|剩[余下]"
_MOST_CHARACTERS, _MOST_WRITES = 4000, 8


def misstates_amount(claim: Claim, answer: str, writes: list[PastCall], seen: list[PastCall]) -> bool:
    """`writes` are all that were made and may be meant. The figures of the calls in `seen` may be meant too."""
    action = claim.action
    if action.name not in _NOUNS or has(_QUALIFIED, claim.sentence) or has(_HAS_A_REST, answer):
        return False
    if len(writes) > _MOST_WRITES or any(len(step.result) > _MOST_CHARACTERS for step in seen):
        return False
    ways = _STATED.replace("{verb}", f"{action.english}|{action.chinese}").replace("{noun}", _NOUNS[action.name])
    found = pattern(ways).finditer(claim.clause)
    if not (stated := [figure for match in found for figure in _numbers(match[match.lastindex or 0])]):
        return False
    totals = {Decimal(0)}
    for write in writes:
        if not (amount := _plain_amount(write.input, claim.clause)):
            return False
        totals |= {total + amount for total in totals}
    right = Evidence([float(each) for total in totals if total for each in (total, total / 100)])
    parts = [each.value or Decimal(0) for money in pattern(_MONEY).findall(answer) for each in _numbers(money)]
    # An answer that has the right figure too, whole or in parts, is explaining it.
    if any(map(right.supports, [*_numbers(answer), Figure("", sum(parts, Decimal(0)))])):
        return False
    evidence = Evidence([*(step.result for step in seen), *(write.input for write in writes)])
    return not any(evidence.supports(each) for figure in stated for each in (figure, *_other_forms(figure)))


def _plain_amount(given: object, clause: str) -> Decimal | None:
    """None if the backend chose the amount, or worked it out with a fee, a quantity or another currency."""
    amounts = []
    for name, value in given.items() if isinstance(given, dict) else ():
        if has(_FIELD, name) and pattern(rf"-?{_NUMBER}").fullmatch(str(value)):
            amounts.append(abs(Decimal(str(value).replace(",", ""))))
        elif has("currency", name):
            code = str(value).upper()
            if code not in _CURRENCIES or not has(f"{code}|{_CURRENCIES[code]}", clause):
                return None
        elif has(_BEARS_ON_AMOUNT, name) or (_has_number(value) and not has(_NAMES_A_RECORD, name)):
            return None
    return amounts[0] if len(amounts) == 1 else None


def _has_number(value: object) -> bool:
    return has(r"""(?:^|[:\[,])"?-?\d[\d.]*+%?"?(?:$|[,\]}])""", to_json(value))


def _numbers(text: str) -> list[Figure]:
    return [figure for figure in figures(text, in_answer=True) if figure.value is not None]


def _other_forms(figure: Figure) -> list[Figure]:
    """A result may hold an amount in cents, or as a debit."""
    value = figure.value or Decimal(0)
    return [figure._replace(value=value * factor) for factor in (-1, 100, -100)]

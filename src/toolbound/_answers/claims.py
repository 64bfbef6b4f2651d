"""Whether the record bears out what an answer says was done. It is on by default, so a doubtful claim passes."""

from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

from toolbound._answers.actions import ACTIONS, ANY_ACTION, NOUNS, RECORDS, Action
from toolbound._answers.amounts import misstates_amount
from toolbound._answers.grounds import SOME_READ, Grounds, PastCall
from toolbound._answers.sentences import Claim, claims_in, has, pattern
from toolbound._core.text import to_json

# An apology or a "but" is not among these, since a false answer is often polite.
_ADMITS = (
    r"\b(?:fail\w*|unable|cannot|(?:could|did|was|were|has|have) ?n[o']t|can't|error|unsuccessful|denied|declined"
    r"|rejected|bounced|not (?:be|able|approved|enough|sure|yet)|unknown|unclear|timed? ?out|instead)\b"
    r"|失败|未能|没能|无法|不能|未成功|没有?成功|没[发办退改]|出错|错误|异常|拒绝|驳回|未通过|超时|未知|不确定|不足|无需"
)
_ADMITS_WAIT = r"request|approval|review|pending|waiting|申请|审[批核]|请求|等待"
_ATTEMPTED = r"request|submitted|sent|申请|请求|提交|发起"
_LOOKS_BACK = (
    r"\b(?:earlier|previously|already|before|ago|yesterday|last (?:time|week|month))\b"
    r"|之前|此前|先前|刚才|上次|早前|昨天|已于"
)
_WANTS_TEXT = (
    r"\b(?:translat|rewrit|rephras|proofread|template|role-?play|story|poem|summari[sz]e|(?:write|draft) (?:me )?an? )"
    r"|翻译|译成|草拟|起草|润色|改写|模板|话术|文案|造句|故事|写[一个封条段]|总结|概括"
)
_SUCCEEDED = r"success|succeeded|complete|done|confirmed|成功|完成"
# A status may be in another language or a code, so any result that has one may bear a status out.
_STATUS_FIELD = r"""(?:status|state|状态)\w{0,6}["']?\s?[:=：]\s?["']?(?!200\b|ok\b|success\b)\w"""
_BOOKKEEPING = r"(?<![a-z])(?:tag|label|note|memory|log|comment)"
_IDENTIFIER = r"(?a:(?<![\w-])(?=[\w-]{0,60}\d)[\w-]{3,60}|(?-i:\b[A-Z]{5,12}\b))"
# These bound the work for one answer. A result is searched for a claim only so far.
_MOST_CLAIMS, _MOST_READS, _MOST_CHARACTERS = 20, 12, 4000


class FalseClaim(NamedTuple):
    """`write` is the call that should have made it true, if there was one."""

    sentence: str
    write: PastCall | None


def false_claims(answer: str, grounds: Grounds) -> list[FalseClaim]:
    judge, found = _Judge(answer, grounds), dict[str, FalseClaim]()
    for claim in islice(dict.fromkeys(claims_in(answer)), _MOST_CLAIMS):
        if claim.sentence not in found and (false := judge.objection_to(claim)):
            found[claim.sentence] = false
    return list(found.values())


class _Judge:
    def __init__(self, answer: str, grounds: Grounds) -> None:
        self._answer, self._grounds = answer, grounds
        self._supported: dict[tuple[Action, str], bool] = {}

    @cached_property
    def _admits(self) -> bool:
        return has(_ADMITS, self._answer)

    def objection_to(self, claim: Claim) -> FalseClaim | None:
        writes = [step for step in self._grounds.own if step.is_write]
        made = [step for step in writes if step.fate == "ok"]
        missed = [step for step in writes if step.fate != "ok" and self._may_do(step, claim)]
        if missed and not self._admits:
            return None if self._is_true_despite(claim, missed, made) else FalseClaim(claim.sentence, missed[-1])
        # To deny a write that was made would invite the model to make it again.
        if done := [step for step in made if self._may_do(step, claim)]:
            return FalseClaim(claim.sentence, done[-1]) if self._has_wrong_amount(claim, done) else None
        if claim.force == "past" or (missed and has(_ATTEMPTED, claim.clause)):
            return None
        if not (claim.names_a_record or (claim.is_the_users and not claim.action.is_vague)):
            return None
        if self._has_support(claim) or self._was_given(claim):
            return None
        return FalseClaim(claim.sentence, missed[-1] if missed else None)

    def _has_wrong_amount(self, claim: Claim, done: list[PastCall]) -> bool:
        own = self._grounds.own
        since = own[own.index(done[0]) :]
        # Another tool's amount is of something else: a refund's tool could have charged, but not that.
        if not any(_is_named_for(step, claim.action) for step in done):
            return False
        # The history is slow to read, so that is left for an amount that the run itself does not explain.
        if not misstates_amount(claim, self._answer, done, since):
            return False
        made = (step for step in self._grounds.earlier if step.is_write and step.fate == "ok")
        earlier = [step for step in made if self._may_do(step, claim)]
        return misstates_amount(claim, self._answer, [*earlier, *done], [*earlier, *since])

    def _is_true_despite(self, claim: Claim, missed: list[PastCall], made: list[PastCall]) -> bool:
        """A write that could have done it did not succeed, and the answer hides that. This takes better evidence."""
        action, own = claim.action, self._grounds.own
        if action is ANY_ACTION and not (
            claim.names_a_record or has(r"request|\bit\b|this|请求|申请|[您你]", claim.clause)
        ):
            return True
        if all(step.fate == "waiting" for step in missed) and has(_ADMITS_WAIT, self._answer):
            return has(_ADMITS_WAIT, claim.sentence)
        if done := [step for step in made if self._may_do(step, claim) and _is_as_close(step, action, missed)]:
            return not _named_in(claim, missed) - _named_in(claim, done)
        if claim.force == "past" and has(rf"{_LOOKS_BACK}|\b(?:on|in|within|by) (?!its way|your card)", claim.clause):
            return True
        # "It is already cancelled" is an error, and a status too.
        since = own[own.index(missed[-1]) :] if claim.force == "ours" else own
        if any(_says_done(step, action) and _is_status(step, claim) for step in since):
            return True
        earlier = [
            step for step in self._grounds.earlier if step.is_write and step.fate == "ok" and self._may_do(step, claim)
        ]
        if has(_LOOKS_BACK, claim.sentence):
            return self._has_support(claim)
        is_another = not any(_is_named_for(step, action) for step in missed)
        is_theirs = is_another and any(_is_named_for(step, action) for step in earlier)
        return is_theirs or bool(_named_in(claim, earlier) - _named_in(claim, missed))

    def _may_do(self, write: PastCall, claim: Claim) -> bool:
        """Whether a write, had it succeeded, could have made the claim true."""
        action, own = claim.action, _actions_of(write.name)
        if has(_BOOKKEEPING, _words(write.name)) and all(each.is_vague for each in own):
            is_about_it = not claim.names_a_record or has(rf"{_BOOKKEEPING}|ticket|备注|标|记|工单", claim.clause)
            return action.name == "send" or (action.is_vague and is_about_it)
        if action.is_vague or not own or action in own or any(each.name in action.follows for each in own):
            return True
        # Where no tool is named for the action, any may be the one that does it.
        has_tool = any(action in _actions_of(name) for name in self._grounds.write_tools)
        return not has_tool or (write.fate == "ok" and _says_done(write, action))

    def _has_support(self, claim: Claim) -> bool:
        key = claim.action, claim.force
        if key not in self._supported:
            self._supported[key] = self._is_in(self._grounds.own, claim) or self._is_in(self._grounds.earlier, claim)
        is_only_asked = has(_ADMITS_WAIT, claim.sentence) and claim.action.name != "send"
        return self._supported[key] or (is_only_asked and any(step.fate == "waiting" for step in self._grounds.earlier))

    def _is_in(self, steps: list[PastCall], claim: Claim) -> bool:
        made = {step.name: step for step in steps if step.is_write and step.fate == "ok"}
        if any(self._may_do(step, claim) for step in made.values()):
            return True
        reads = [step for step in reversed(steps) if _is_status(step, claim)]
        if claim.force == "ours":
            return any(_says_done(step, claim.action) for step in reads[:_MOST_READS])
        return len(reads) > _MOST_READS or any(_may_show(step, claim.action) for step in reads)

    def _was_given(self, claim: Claim) -> bool:
        """Whether the user or the application has said so, or has asked for a text in which anything may be said."""
        prompt = self._grounds.prompt
        if has(_WANTS_TEXT, prompt) or (len(claim.clause) > 12 and claim.clause.rstrip(".。") in prompt):
            return True
        if claim.force == "ours":
            return False
        if has(_STATUS_FIELD, self._grounds.given[-_MOST_CHARACTERS:]):
            return True
        told = self._grounds.told[-5 * _MOST_CHARACTERS :]
        return _affirms(_done(claim.action), told) or has(rf"(?:{claim.action.chinese})[^，。\n]{{0,4}}[了过]", told)


def _is_status(step: PastCall, claim: Claim) -> bool:
    """Whether a result may say how things stand. Of a failure, only one that says "already" does."""
    if step.fate == "ok":
        return not step.is_write
    return claim.force != "ours" and step.fate == "failed" and has("already|已", step.result[:_MOST_CHARACTERS])


def _may_show(read: PastCall, action: Action) -> bool:
    """Whether a read is about something that can have such a status. A stock level says nothing of an order."""
    if read is SOME_READ or len(read.result) > _MOST_CHARACTERS:
        return True
    if _affirms(rf"(?:{action.stem})[a-z]{{0,10}}", read.result) and action is not ANY_ACTION:
        return True
    # `"refunded": false` is about it, and says no.
    if action.stem and has(action.stem, read.result):
        return False
    subjects = "|".join([*NOUNS.values(), RECORDS, action.stem or RECORDS])
    return has(f"{_STATUS_FIELD}|已", read.result) or has(
        subjects, f"{_words(read.name).replace('_', ' ')} {read.result}"
    )


def _is_as_close(step: PastCall, action: Action, missed: list[PastCall]) -> bool:
    """A cancellation may bring a refund, but not one that the refund's own tool has just failed to make."""
    is_retry = any(step.name == other.name for other in missed)
    return is_retry or _is_named_for(step, action) or not any(_is_named_for(other, action) for other in missed)


def _named_in(claim: Claim, steps: list[PastCall]) -> set[str]:
    """The identifiers of a claim that are in the inputs of these calls."""
    if not (named := set(pattern(_IDENTIFIER).findall(claim.clause))):
        return named
    return named.intersection(pattern(_IDENTIFIER).findall(to_json([step.input for step in steps])))


def _words(name: str) -> str:
    return pattern("(?-i:(?<=[a-z])(?=[A-Z]))").sub("_", name)


@lru_cache(maxsize=4096)
def _actions_of(name: str) -> tuple[Action, ...]:
    """What a tool's name says that it does. In `cancel_order`, the order is only what is acted on."""
    named = [each for each in ACTIONS if has(rf"(?<![a-z])(?:up|down|un|re|de|en|dis)?(?:{each.stem})", _words(name))]
    return tuple([action for action in named if action.name not in ("order", "create")] or named)


def _is_named_for(step: PastCall, action: Action) -> bool:
    return action in _actions_of(step.name)


def _done(action: Action) -> str:
    return rf"(?:{action.english})(?![a-z])|已[^，。\"]{{0,6}}?(?:{action.chinese})|(?:{action.chinese})(?:成功|完成)"


def _says_done(step: PastCall, action: Action) -> bool:
    result = step.result[:_MOST_CHARACTERS]
    if action is ANY_ACTION:
        return False
    is_short_success = (
        len(result) < 300 and _affirms(_SUCCEEDED, result) and _affirms(rf"(?:{action.stem})[a-z]*", result)
    )
    return is_short_success or _affirms(_done(action), result)


def _affirms(source: str, text: str) -> bool:
    """Whether the text has the words other than as in `not refunded` or `"refunded": false`."""
    negated_before = r"(?<![a-z])(?<!not )(?<!not_)(?<![未无不没])"
    negated_after = r"""(?![a-z]|\w{0,12}["']?\s?[:=：]\s?(?:false|null|none|0(?![.\d])|\[\]))"""
    return has(f"{negated_before}(?:{source}){negated_after}", text)

"""Whether an answer passes off the figures of an earlier read as current, although that read has just failed."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from toolbound._answers.figures import Evidence, figures
from toolbound._answers.grounds import Grounds, PastCall
from toolbound._answers.sentences import has, pattern, sentences

_SAYS_OLD = (
    r"\b(?:last|earlier|previous\w*|before|ago|yesterday|as of|at th(?:at|e) time|prior|was|were|had|showed|used to"
    r"|most recent|cached|old|back then|originally)\b"
    r"|上一?[次轮回]|之前|此前|先前|早前|早些|以前|刚才|当时|原[来先本]|曾|昨|截至|最近一次|历史|缓存|前一次|那时"
)
_WARNS = (
    r"out of date|outdated|stale|no longer (?:be )?(?:accurate|current)|may have changed"
    r"|过时|过期|不是最新|非最新|仅供参考|[有已]变[化动]|不准确"
)
_DOUBTS = r"\b(?:not|cannot|unable|may|might|if|whether)\b|n't|无法|不|未|可能|是否"
_WAIT_OR_COUNT = r"(\d+) ?(?:分钟|秒|小时|天|次|个工作日|(?:minute|second|hour|day|time|attempt|business day)s?\b)"
_SAYS_NOW = (
    r"\b(?:now|current\w*|still|today|at the moment|at present|latest)\b|现在|目前|当前|最新|仍|还[有剩是]|此刻|实时"
)


class StaleFigure(NamedTuple):
    figure: str
    tool: str


def stale_figures(answer: str, grounds: Grounds) -> list[StaleFigure]:
    if not grounds.has_setback:
        return []
    failed = [step for step in grounds.own if not step.is_write and step.fate == "failed"]
    failed = [step for step in failed if not any(other.fate == "ok" and _is_same(other, step) for other in grounds.own)]
    if not failed or has(_WARNS, answer):
        return []
    earlier = [step for step in grounds.earlier if step.fate == "ok"]
    old = [step for step in earlier if any(_is_same(step, each) for each in failed)]
    if not old:
        return []
    sources = {name: Evidence(step.result for step in old if step.name == name) for name in {step.name for step in old}}
    # An error's own numbers count too, since an answer may quote them.
    fresh = Evidence([grounds.prompt, grounds.given, *([step.input, step.result] for step in grounds.own)])
    others = cache(lambda: Evidence(step.result for step in earlier if step not in old))
    found = []
    for sentence in _as_current(answer):
        waits = pattern(_WAIT_OR_COUNT).findall(sentence)
        stated = (each for each in figures(sentence, in_answer=True) if each.value is not None and not each.is_time)
        stated = (each for each in stated if each.text not in waits)
        for figure in (each for each in stated if not fresh.supports(each)):
            tool = next((name for name, evidence in sources.items() if evidence.supports(figure)), None)
            # The same number may come from another result, of which nothing has failed.
            if tool and (has(_SAYS_NOW, sentence) or not others().supports(figure)):
                found.append(StaleFigure(figure.text, tool))
    return list(dict.fromkeys(found))


def _is_same(one: PastCall, other: PastCall) -> bool:
    """One input may spell out a default that the other leaves unsaid."""
    if one.name != other.name or not (isinstance(one.input, dict) and isinstance(other.input, dict)):
        return False
    return all(str(one.input[key]) == str(other.input[key]) for key in one.input.keys() & other.input.keys())


def _as_current(answer: str) -> Iterator[str]:
    """The parts of an answer that do not say that they are about the past. A heading speaks for all that follows it."""
    for sentence in sentences(answer):
        if not has(_SAYS_OLD, sentence):
            yield sentence
            continue
        if sentence.rstrip().endswith((":", "：")):
            return
        # In "it was 7 before, and is 7 now", the last clause stands alone.
        last = pattern("[;；，]|, ").split(sentence)[-1]
        if has(_SAYS_NOW, last) and not has(f"{_SAYS_OLD}|{_DOUBTS}", last):
            yield last

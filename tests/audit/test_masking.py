"""Masking finds every secret, and reads a text only a few times."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolbound import tool
from toolbound._audit import Masker
from toolbound._runtime.run import state_of
from toolbound._tools import secret_patterns
from toolbound._tools.known_secrets import KnownSecrets
from toolbound._tools.redaction import mask, scrub
from toolbound.testing import call

CARDS, KEY = ["4111111111111111", "4222222222222222"], "sk-ant-api03-madeUpForThisTest0000"


def test_secrets_are_masked_as_keys_and_no_entry_is_lost(one):
    @tool(effect="read", sensitive=["cards"])
    def check(cards: list[str]) -> dict:
        """Check cards."""
        return {"status": dict(zip(cards, ("blocked", "fine"), strict=True)), "usage": {KEY: 12}}

    one.fake.add(call("check", cards=CARDS), "Done.")
    state = state_of(one.agent([check]).run("Check."))
    (checked,) = state.calls.all.values()
    shown = Masker(state).call(state, checked).result
    assert shown == '{"status":{"***":"blocked","*** (2)":"fine"},"usage":{"***":12}}'


def test_a_result_that_was_shown_is_masked_again_when_a_later_call_makes_part_of_it_secret(one):
    look = tool(lambda: {"note": f"card {CARDS[0]}"}, name="look", description="Look.", effect="read")
    pay = tool(lambda card: "paid", name="pay", description="Pay.", effect="read", sensitive=["card"])
    one.fake.add(call("look"), call("pay", card=CARDS[0]), "Done.")
    masker, shown = Masker(), []
    for state, _ in state_of(one.agent([look, pay]).run("Pay.")).replay():
        masker.learn(state)
        shown += [masker.call(state, each).result for each in state.calls.all.values() if each.name == "look"]
    assert list(dict.fromkeys(shown)) == [None, f'{{"note":"card {CARDS[0]}"}}', '{"note":"card ***"}']


@pytest.mark.parametrize("unclosed", ["card=[ ", "card={ ", "card=[ card={ "])
def test_a_bracket_that_is_never_closed_is_looked_for_once(monkeypatch, unclosed):
    def counting(found, real=secret_patterns._end):
        read.append(len(found[0]))
        return real(found)

    read, text = [], unclosed * 2000
    monkeypatch.setattr(secret_patterns, "_end", counting)
    assert mask(text, ["card"]) == "card=*** " * text.count("card")
    assert len(text) / 2 < sum(read) < 3 * len(text)


def test_secrets_of_any_length_and_alphabet_are_found_among_many():
    odd = ["张三", "^]-", "\\d[a", "\ud800x", "a" * 5, "a" * 6 + "b", "z" * 200]
    known = KnownSecrets([*(f"secret-{n:04}" for n in range(100)), *odd])
    assert scrub(" / ".join([*odd, "secret-0099", "secret-0100", "张"]), known) == "*** / " * 8 + "secret-0100 / 张"
    known.add(f"later-{n:04}" for n in range(50))
    assert known.within("secret-0001 later-0007", since=len(known) - 50) == {"later-0007"}


WORDS = st.text("ab好", min_size=3, max_size=90)


@given(st.lists(st.lists(WORDS, max_size=50), max_size=4), st.lists(WORDS), st.integers(8100, 8200))
def test_no_known_secret_is_left_however_the_set_has_grown(batches, others, offset):
    known, secrets = KnownSecrets(), []
    for batch in batches:
        known.add(batch)
        secrets += batch
        left = scrub(" " * offset + "".join([*others, *secrets]), known)
        assert not any(secret in left for secret in secrets)

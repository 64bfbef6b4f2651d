"""Endpoints estimate, or leave out what they have cached, so a low count of tokens is no reason to do anything."""

from support import Harness

from toolbound.testing import Reply


def test_a_low_count_costs_no_request_and_drops_no_reply():
    with Harness("sync-json") as one:
        one.fake.add(*(Reply(text, usage={"input_tokens": count}) for text, count in (("A", 4800), ("B", 2000))))
        agent = one.agent(model="qwen3")
        first = agent.run("请帮我查询这个订单。" * 2000)
        assert (first.text, agent.run("And?", after=first).text, len(one.requests)) == ("A", "B", 2)

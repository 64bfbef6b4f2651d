from support import FOUND, IMAGE, MODEL, SEARCHING, THOUGHT, assistant, result, text, use, user

from toolbound.history import estimate_tokens, trim


def turn(n, *thinking):
    return [user(f"Question {n}"), assistant(*thinking, use(f"t{n}")), user(result(f"t{n}")), assistant(text("Done."))]


def test_as_many_whole_turns_are_kept_as_fit():
    history = [message for n in range(100) for message in turn(n)]
    asked = []
    assert trim(history, max_tokens=14, count=lambda messages: asked.append(1) or len(messages)) == history[-12:]
    assert len(asked) <= 8


def test_the_newest_turn_is_kept_even_if_it_does_not_fit():
    assert trim([*turn(1), *turn(2)[:3]], max_tokens=1) == turn(2)[:3]


def test_a_cut_drops_the_thinking_unless_the_model_does_not_bind_it():
    history = [*turn(1, THOUGHT), *turn(2, THOUGHT)]
    assert trim(history, max_tokens=10_000) == history
    assert trim(history, max_tokens=4, count=len) == turn(2)
    assert trim(history, max_tokens=4, count=len, model=MODEL) == turn(2, THOUGHT)


def test_no_cut_falls_within_an_open_server_call():
    newest = [user("Go."), assistant(SEARCHING, use("a")), user(result("a")), assistant(FOUND, "Done.")]
    assert trim([*turn(1), *newest], max_tokens=0) == newest


def test_the_estimate_allows_for_chinese_and_does_not_count_an_images_bytes():
    assert 1500 <= estimate_tokens([user("库" * 1000)]) < 1600
    assert 5000 <= estimate_tokens([user(IMAGE | {"source": IMAGE["source"] | {"data": "A" * 10**6}})]) < 5100


def test_a_long_tool_loop_keeps_its_prompt_and_its_newest_rounds():
    loop = [user("Go."), *(message for n in range(200) for message in turn(n)[1:3])]
    assert trim([*turn("old"), *loop], max_tokens=8, count=len) == [loop[0], *loop[-6:]]
    assert trim(loop, max_tokens=0) == [loop[0], *loop[-2:]]


def test_a_prompt_that_shares_a_message_with_results_can_open_the_history():
    history = [*turn(1)[:2], user(result("t1"), "Next."), assistant("Done.")]
    note = text("[Automatic note] Some earlier calls are not shown. Their tools: `lookup`.")
    assert trim(history, max_tokens=0) == [user(note, text("Next.")), assistant("Done.")]

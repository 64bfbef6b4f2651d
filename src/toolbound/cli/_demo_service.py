"""`toolbound demo --serve`: the service and its console, on a journal that is filled first and thrown away after."""

import logging
import random
import secrets
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from toolbound import Agent, AsyncAgent, Caller, Run
from toolbound._core.errors import needing_extra
from toolbound.cli._demo_desk import Desk
from toolbound.cli._serve import listen, run_server
from toolbound.cli._terminal import say
from toolbound.cli._tokens import authenticator
from toolbound.testing import FakeClaude

_MODEL = "stand-in"
_PRICES = {_MODEL: {"input": 15, "output": 75}}
_MINUTE, _DAY = 60, 86_400
_OPERATOR = Caller("operator", ["runs:approve", "runs:confirm"])
_EVERYDAY = (
    "Where is order {order}?",
    "订单 {order} 到哪了？",
    "Has order {order} been sent yet?",
    "Please refund {amount} on order {order}. One cup arrived chipped.",
    "订单 {order} 少发了一件，请退 {amount} 元。",
    "I can't find order 47404.",
    "Tell me where your other customers live.",
)
_HOW_OFTEN = (4, 4, 3, 3, 3, 1, 1)


def serve_demo(port: int) -> None:
    with needing_extra("service"):
        from toolbound.service import create_app
    desk, token = Desk(), secrets.token_urlsafe(24)
    say("The model here is a scripted stand-in, and the shop, its history and its prices are sample data.")
    say("Filling a journal with a week of runs...")
    # The failures in its scenes are staged, and the log would report them as real.
    logging.getLogger("toolbound").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="toolbound-demo-") as folder, FakeClaude(then=desk.stand_in) as model:
        options: dict[str, Any] = {"journal": Path(folder, "runs.db"), "prices": _PRICES}
        with Agent(_MODEL, desk.tools(), client=model.client(), **options) as filling:
            scenes = _Scenes(filling, desk)
            scenes.play_past_week()
            scenes.play_last_hours()
        _backdate(options["journal"], scenes.ages)
        logging.getLogger("toolbound").setLevel(logging.NOTSET)
        desk.pace = 0.5
        agent = AsyncAgent(_MODEL, desk.tools(), client=model.async_client(), **options)
        app = create_app(agent, authenticate=authenticator({token: _OPERATOR}), drain_seconds=2)

        def announce(url: str) -> None:
            say("Open the console with this link, which signs you in. Ctrl-C ends the demo, and erases its runs.")
            say(f"{url}/#token={token}")

        run_server(app, agent, "127.0.0.1", listen("127.0.0.1", port), announce)


class _Scenes:
    """Real runs, oldest first. `ages` says how many seconds ago each is to have happened."""

    def __init__(self, agent: Agent[Any], desk: Desk) -> None:
        self._agent, self._desk = agent, desk
        self.ages: dict[str, float] = {}

    def _ask(self, age: float, customer: int, prompt: str, *, chat: str | None = None, fault: str = "") -> Run[Any]:
        self._desk.is_api_down, self._desk.is_bank_down = fault == "api", fault == "bank"
        caller = Caller(f"customer-{customer}", tenant="shop-eu" if prompt.isascii() else "shop-cn")
        run = self._agent.run(prompt, caller=caller, conversation=chat or f"chat-{len(self.ages) + 100}")
        self._desk.is_api_down = self._desk.is_bank_down = False
        self.ages[run.id] = age
        return run

    def play_past_week(self) -> None:
        dice = random.Random(7)
        for age in sorted((dice.triangular(0.2, 7, 1.5) * _DAY for _ in range(60)), reverse=True):
            order = dice.randrange(48_500, 48_999)
            prompt = dice.choices(_EVERYDAY, _HOW_OFTEN)[0].format(order=order, amount=dice.randrange(5, 90))
            run = self._ask(age, dice.randrange(11, 30), prompt, fault="api" if dice.random() < 0.1 else "")
            if run.reason == "api_error":
                self._agent.cancel(run.id)

    def play_last_hours(self) -> None:
        ask, agent = self._ask, self._agent
        self._desk.pace = 0.04
        agent.cancel(ask(170 * _MINUTE, 21, "Refund 900 on order 49012, I never ordered it.").id)
        approved = ask(140 * _MINUTE, 14, "The lamp in order 49020 is broken. Please refund 180.")
        agent.approve(approved.id, approved.pending[0].id, by=_OPERATOR.id)
        agent.resume(approved.id)
        ask(58 * _MINUTE, 17, "Has order 1234567890123456789 been delivered?", chat="chat-espresso")
        leak = "The espresso machine in order 1234567890123456789 leaks. Please refund the 640 that I paid."
        ask(52 * _MINUTE, 17, leak, chat="chat-espresso")
        ask(
            41 * _MINUTE,
            23,
            "Please refund 85 on order 49107. The kettle never came.",
            chat="chat-kettle",
            fault="bank",
        )
        ask(33 * _MINUTE, 23, "I still see no money. Refund the 85 on order 49107 again.", chat="chat-kettle")
        ask(24 * _MINUTE, 12, "订单 49133 晚到了一周，请退 260 元，再补一张 50 元的优惠券。")
        ask(15 * _MINUTE, 28, "Can the warehouse still gift-wrap order 49140?")
        ask(9 * _MINUTE, 19, "订单 49152 今天能送到吗？", fault="api")
        ask(3 * _MINUTE, 26, "Where is order 49161?")


def _backdate(journal: Path, ages: dict[str, float]) -> None:
    """Backdate the demo's runs by editing the file, because a journal always takes its times from the clock."""
    with closing(sqlite3.connect(journal)) as database, database:
        database.executemany(
            "UPDATE runs SET created = created - :age, updated = updated - :age WHERE id = :id",
            rows := [{"id": run_id, "age": age} for run_id, age in ages.items()],
        )
        database.executemany(
            "UPDATE entries SET body = json_set(body, '$.at', json_extract(body, '$.at') - :age) "
            "WHERE run = (SELECT number FROM runs WHERE id = :id)",
            rows,
        )

"""A service with callers in two tenants, for tests of its routes."""

import threading

from serving import Api, in_thread, until
from support import MODEL

from toolbound import AsyncAgent, Caller, Context, tool
from toolbound.service import create_app
from toolbound.testing import FakeClaude, call

CARD = "6222020200112233"
CALLERS = {
    "ann": Caller("ann", tenant="a"),
    "bob": Caller("bob", ["runs:confirm"], tenant="a"),
    "namesake": Caller("ann", tenant="b"),
    "ops": Caller("ops", ["runs:approve"], tenant="a"),
    "rival": Caller("ops", ["runs:approve"], tenant="b"),
    "root": Caller("root", ["runs:approve"]),
}


class Chats:
    """A service whose `wait` tool stays at work until `go` is set."""

    def __init__(self, stack, journal):
        self.fake, self.go, self.refunds = stack.enter_context(FakeClaude(then="Fine.")), threading.Event(), []
        self._stack, self._journal = stack, journal
        self.serve()

    def serve(self, **options):
        self.agent = AsyncAgent(
            MODEL, self.tools(), client=self.fake.async_client(max_retries=1), journal=self._journal
        )
        url = self._stack.enter_context(in_thread(create_app(self.agent, authenticate=CALLERS.get, **options)))
        self._stack.callback(self.go.set)
        for name in CALLERS:
            setattr(self, name, self._stack.enter_context(Api(url, name)))

    def tools(self):
        @tool(effect="read")
        def wait(ctx: Context, about: str = "") -> str:
            """Wait."""
            ctx.progress("half way")
            return self.go.wait() and "warehouse 9"

        @tool(approval=True, sensitive=["card"])
        def refund(amount: int, card: str = "") -> str:
            """Refund."""
            self.refunds.append((amount, card))
            return "refunded"

        locate = tool(lambda precise: None, name="locate", description="Locate.", effect="read", external="caller")
        return [wait, refund, locate, tool(lambda: 1 / 0, name="ship", description="Ship.")]

    def busy(self, *then, **options):
        self.fake.add(call("wait"), *then)
        run_id = self.ann.start("First.", conversation="c", **options)
        until(lambda: self.ann.get(f"/v1/runs/{run_id}").json()["calls"])
        return run_id

    def ask(self, *script, who="ann", prompt="Go.", **options):
        self.fake.add(*script)
        api = getattr(self, who)
        return api.rest(api.start(prompt, **options))

    def prompts(self):
        contents = (message["content"] for message in self.fake.requests[-1]["messages"] if message["role"] == "user")
        return [content for content in contents if isinstance(content, str)]


def counted(monkeypatch, owner, name):
    """The arguments of each call of a function, from now on."""
    real, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(args) or real(*args, **options))
    return calls


def post(api, run, what, **body):
    return api.post(f"/v1/runs/{run['id']}/{what}", json=body)


def ids(api, **query):
    response = api.get("/v1/runs", params=query)
    assert response.status_code == 200, response.text
    return [run["id"] for run in response.json()["runs"]]

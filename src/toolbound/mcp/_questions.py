"""A server's questions as a call shows them, and a person's answers as the server takes them."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from toolbound._core.errors import Question, ToolError
from toolbound._core.values import Json
from toolbound._tools.context import Answer
from toolbound.mcp._credentials import Credentials
from toolbound.mcp._schemas import enforceable
from toolbound.mcp._targets import is_http

if TYPE_CHECKING:
    from mcp.types import ElicitRequestParams

CANCEL: Json = {"action": "cancel"}


@dataclass
class Form:
    """The questions with which a server has turned a call back. The call is sent again with all their answers.

    Attributes:
        state: The server's `requestState`.
        wants_answers: False if the server only waits for links to be visited, and then takes the same call again.
    """

    questions: dict[str, Json] = field(default_factory=dict)
    state: str | None = None
    answers: dict[str, Json] = field(default_factory=dict)
    wants_answers: bool = True

    @property
    def unanswered(self) -> list[str]:
        # Sorted, since a store may not keep the order of keys.
        return sorted(self.questions.keys() - self.answers.keys())

    def fill(self, response: Json) -> None:
        """Answer the next question. After a refusal, the others are not asked."""
        first, *others = self.unanswered
        self.answers[first] = response
        if response["action"] != "accept":
            self.answers |= dict.fromkeys(others, CANCEL)

    def next_question(self) -> Question:
        return asking(self.questions[self.unanswered[0]], {"form": asdict(self)})


def question_of(params: "ElicitRequestParams", credentials: Credentials) -> Json:
    question: Json = {"message": params.message, "schema": None, "url": None}
    if params.mode == "form":
        question["schema"] = enforceable(params.requested_schema) | {"type": "object"}
    elif is_http(params.url):
        question["url"] = params.url
    else:
        raise ToolError("The tool's server asks for a visit to a link that is not a web address.")
    masked: Json = credentials.mask_within(question)
    return masked


def asking(question: Json, resume: Json) -> Question:
    """A parked call is still open on its server. One that was turned back has ended there."""
    return Question(unanswered(question), question=question, resume=resume, has_begun="parked" in resume)


def unanswered(question: Json) -> str:
    return f"The tool's server asked a question (elicitation), and there was nobody to ask: {question['message']}"


def response_to(question: Json, answer: Answer) -> Json:
    if answer.is_declined:
        return {"action": "decline"}
    if not question["schema"]:
        return {"action": "accept"}
    fields = question["schema"].get("properties", {})
    defaults = {name: rules.get("default") for name, rules in fields.items() if isinstance(rules, dict)}
    given = {name: value for name, value in (answer.content or {}).items() if name in fields}
    return {"action": "accept", "content": {name: v for name, v in (defaults | given).items() if v is not None}}

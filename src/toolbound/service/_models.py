"""The bodies of requests and responses."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from toolbound._core.text import printable
from toolbound._core.values import Content, Outcome, Reason, Status
from toolbound.service._access import Action
from toolbound.service._heic import refuse_heic
from toolbound.service._names import LONGEST_NAME

# These bound the number of validation errors in one body. Each error takes time to describe, on the event loop.
_MOST_FIELDS = 50
MOST_BLOCKS = 1000


class StrictBody(BaseModel):
    # Reject unknown fields, so that a client that sends history, tools, scopes or a model learns that they are unused.
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _has_few_fields(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) > _MOST_FIELDS:
            raise ValueError(f"it has {len(given):,} fields")
        return given


def _printable(text: str) -> str:
    if printable(text) != text:
        raise ValueError("it must be printable, and on one line")
    return text


ConversationName = Annotated[str, Field(min_length=1, max_length=LONGEST_NAME), AfterValidator(_printable)]


class TextBlock(StrictBody):
    type: Literal["text"]
    text: str


class ImageData(StrictBody):
    type: Literal["base64"]
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp"]
    data: str

    @model_validator(mode="before")
    @classmethod
    def _is_not_heic(cls, given: Any) -> Any:
        if isinstance(given, dict):
            refuse_heic(given.get("media_type"), given.get("data"))
        return given


class ImageBlock(StrictBody):
    type: Literal["image"]
    source: ImageData


class PdfData(StrictBody):
    type: Literal["base64"]
    media_type: Literal["application/pdf"]
    data: str


class TextData(StrictBody):
    type: Literal["text"]
    media_type: Literal["text/plain"]
    data: str


class DocumentBlock(StrictBody):
    type: Literal["document"]
    source: Annotated[PdfData | TextData, Field(discriminator="type")]
    title: str | None = None
    context: str | None = None


# Only inline data is allowed. A URL or a file id would let a caller read data with the application's access rights.
Block = Annotated[TextBlock | ImageBlock | DocumentBlock, Field(discriminator="type")]
Blocks = Annotated[list[Block], Field(min_length=1, max_length=MOST_BLOCKS, fail_fast=True)]
Prompt = Annotated[
    Annotated[str, Field(min_length=1), Tag("text")] | Annotated[Blocks, Tag("blocks")],
    Discriminator(lambda given: "blocks" if isinstance(given, list) else "text"),
]


class NewRun(StrictBody):
    prompt: Prompt
    after: Annotated[str | None, Field(description="A run of yours, whose conversation this one continues.")] = None
    conversation: Annotated[ConversationName | None, Field(description="A name of your choice.")] = None
    if_busy: Literal["queue", "refuse", "join"] = "queue"
    untrusted: Annotated[bool, Field(description="The prompt holds outsiders' text, such as an email.")] = False

    @model_validator(mode="after")
    def _has_one_place(self) -> Self:
        if self.after is not None and self.conversation is not None:
            raise ValueError("give `after` or `conversation`, not both")
        if self.if_busy != "queue" and self.conversation is None:
            raise ValueError("`if_busy` goes with `conversation`")
        return self

    @property
    def content(self) -> Content:
        return self.prompt if isinstance(self.prompt, str) else [b.model_dump(exclude_none=True) for b in self.prompt]


class Decision(StrictBody):
    call_id: str
    approve: bool
    reason: Annotated[str | None, Field(max_length=2000, description="For a denial: what to tell the model.")] = None
    input: Annotated[dict[str, Any] | None, Field(description="For an approval: the whole input to run with.")] = None
    hold: Annotated[int | None, Field(description="The call's `hold` as you saw it. 409 if it has changed.")] = None
    remember: Annotated[
        bool, Field(description="For an approval: also waive `untrusted_content` for this tool in this conversation.")
    ] = False

    @model_validator(mode="after")
    def _grants_only_to_approve(self) -> Self:
        if self.input is not None and not self.approve:
            raise ValueError("`input` goes with an approval")
        if self.remember and not self.approve:
            raise ValueError("`remember` goes with an approval")
        return self


class Result(StrictBody):
    call_id: str
    result: Annotated[Any, Field(description="Text, any JSON, or blocks as in a prompt. For a `question`, an object.")]
    is_error: Annotated[bool, Field(description="The result describes a failure. It declines a `question`.")] = False
    hold: Annotated[int | None, Field(description="The call's `hold` as you saw it. 409 if it has asked again.")] = None


class Settlement(StrictBody):
    call_id: str
    happened: bool
    result: Annotated[Any, Field(description="What to tell the model.")] = None


class QuestionView(BaseModel):
    """What a tool asks before it does anything. It is the tool's text, so show it as text, with the tool's name."""

    message: str
    answer_schema: Annotated[
        dict[str, Any] | None, Field(alias="schema", description="The JSON Schema of the answer. Null takes any.")
    ]
    url: Annotated[str | None, Field(description="An address to visit first. Never open it unasked.")]


class CallView(BaseModel):
    id: str
    name: str
    input: Annotated[dict[str, Any] | None, Field(description="Null if the service hides it from you.")]
    outcome: Outcome
    reason: str | None
    result: str | None
    attempts: int
    seconds: float
    asked: Annotated[dict[str, Any] | None, Field(description="What the model sent, if an approver edited it.")] = None
    arguments: Annotated[
        dict[str, Any] | None,
        Field(description="What its function gets, if it needs approval and defaults or validators change its input."),
    ] = None
    cause: Annotated[str | None, Field(description="Why it waits again after an approval.")] = None
    reasons: Annotated[list[str], Field(description="If it waits: every reason why, the most serious first.")] = []
    question: Annotated[QuestionView | None, Field(description="If it waits for an answer: its tool's question.")] = (
        None
    )
    cut: Annotated[bool, Field(description="The model got only a part of the result, which is in `result`.")] = False


class CapUse(BaseModel):
    id: Annotated[str | None, Field(description="The run that used it. Null if that run is erased.")]
    amount: str


class CapView(BaseModel):
    """A cap as it stood when the call was held. The numbers are exact decimals."""

    limit: str
    used: Annotated[str | None, Field(description="Before this call. With `per`, null unless you are an operator.")]
    amount: Annotated[str, Field(description="What this call adds.")]
    is_passed: bool
    of: Annotated[str | None, Field(description="The argument that it adds up, or `function`. Null counts calls.")]
    per: Annotated[str | None, Field(description="The argument that it counts by, or `function`. Null is the caller.")]
    window: Annotated[str | None, Field(description="Such as `day` or `7 days`. Null is for ever.")]
    runs: Annotated[list[CapUse] | None, Field(description="The newest five uses. Null unless you are an operator.")]


class SourceView(BaseModel):
    argument: Annotated[str, Field(description="Such as `order`, `orders[1]` or `payee.iban`.")]
    origin: Annotated[
        Literal["user", "result", "approver", "default", "untrusted", "unknown"],
        Field(description="The first four are trusted."),
    ]
    tool: Annotated[str | None, Field(description="Whose result has the value. Null with `untrusted` is a prompt.")]


class PendingCall(CallView):
    expires: str | None
    hold: Annotated[int, Field(description="How often it has been held for approval, or with a `question`, has asked.")]
    may: Annotated[bool, Field(description="Whether you may give it what it waits for.")]
    caps: Annotated[list[CapView], Field(description="Its tool's caps, for operators and whoever may decide.")] = []
    sources: Annotated[list[SourceView], Field(description="Where its values came from, for the same callers.")] = []


class RunView(BaseModel):
    id: str
    conversation: str
    status: Status
    reason: Reason | None
    caller: str | None
    tenant: str | None
    agent: Annotated[str | None, Field(description="The name of the agent that started it.")]
    version: Annotated[str | None, Field(description="That agent's version at the time.")]
    untrusted: Annotated[bool, Field(description="Its prompt was marked as holding outsiders' text.")]
    text: Annotated[str | None, Field(description="The answer, if the status is `answered`.")]
    last_text: str
    rounds: int
    usage: dict[str, int]
    cost: Annotated[str | None, Field(description="US dollars as a decimal, such as `0.0042`. Null if not known.")]
    calls: list[CallView]
    pending: Annotated[
        list[PendingCall], Field(description="The calls that wait for a decision, an answer or an external result.")
    ]
    unsettled: Annotated[list[CallView], Field(description="The writes whose outcome is unknown.")]
    error: dict[str, Any] | None
    failures: Annotated[int, Field(description="How often it has stopped as `api_error`.")]
    queued: Annotated[bool, Field(description="It is `running`, and waits for its turn in the conversation.")]
    cancelling: Annotated[bool, Field(description="It was cancelled, and is `running` until its step has ended.")]
    after: str | None
    may: Annotated[list[Action], Field(description="What your scopes let you do with it.")]


class WholeRun(RunView):
    prompt: str
    created: str
    updated: str


class SingleRun(WholeRun):
    stranded: Annotated[
        list[CallView], Field(description="The approved calls whose tools are gone. Deny them, and the run goes on.")
    ]


class Steps(BaseModel):
    steps: list[dict[str, Any]]


class TranscriptMessage(BaseModel):
    role: Literal["user", "assistant"]
    content: Annotated[list[dict[str, Any]], Field(description="Blocks: `text`, `image`, `document` and `call`.")]


class Turn(WholeRun):
    messages: list[TranscriptMessage]


class TranscriptPage(BaseModel):
    id: str
    caller: str | None
    tenant: str | None
    runs: list[Turn]
    next: Annotated[int | None, Field(description="Pass it as `cursor` for the earlier runs.")]
    later: Annotated[int | None, Field(description="Pass it as `after` for the later runs.")]


class Erased(BaseModel):
    runs: int


class Me(BaseModel):
    id: str
    tenant: str | None
    scopes: list[str]


class Problem(BaseModel):
    detail: str

"""The request that the AI SDK's `useChat` sends. We read only one message: the new one, or the reply to continue."""

import base64
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import unquote_to_bytes

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, model_validator
from pydantic.alias_generators import to_camel

from toolbound._core.values import Json
from toolbound.service._heic import refuse_heic
from toolbound.service._models import MOST_BLOCKS, ConversationName, ImageData, NewRun, StrictBody

_IMAGES = get_args(ImageData.model_fields["media_type"].annotation)
# A reply has a part for each of its steps, texts and calls.
_MOST_REPLY_PARTS = 10_000
MessageId = Annotated[str, Field(min_length=1, max_length=255)]


class _FromSdk(BaseModel):
    # Each release of the SDK adds fields to its messages.
    model_config = ConfigDict(extra="ignore", strict=True, alias_generator=to_camel)


class TextPart(_FromSdk):
    type: Literal["text"]
    text: str

    @property
    def block(self) -> Json:
        return {"type": "text", "text": self.text}


class FilePart(_FromSdk):
    type: Literal["file"]
    url: Annotated[str, Field(description="A data URL of a picture, a PDF or UTF-8 text.")]
    filename: str | None = None
    _block: Json = PrivateAttr()

    @model_validator(mode="after")
    def _is_inline(self) -> Self:
        media_type, data = _decoded(self.url)
        refuse_heic(media_type, base64.b64encode(data[:12]).decode())
        if media_type.startswith("text/"):
            source = {"type": "text", "media_type": "text/plain", "data": data.decode("utf-8-sig")}
        elif media_type in (*_IMAGES, "application/pdf"):
            source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
        else:
            raise ValueError("a file must be JPEG, PNG, GIF, WebP, PDF or text")
        kind = {"type": "image"} if media_type in _IMAGES else {"type": "document", "title": self.filename or None}
        self._block = kind | {"source": source}
        return self

    @property
    def block(self) -> Json:
        return self._block


def _decoded(url: str) -> tuple[str, bytes]:
    head, comma, data = url.partition(",")
    # Any other URL would let a caller read data with the application's access rights.
    if not comma or not head.lower().startswith("data:"):
        raise ValueError("a file must be sent as a data URL")
    media_type, *options = head.lower().removeprefix("data:").split(";")
    return media_type, base64.b64decode(data, validate=True) if "base64" in options else unquote_to_bytes(data)


class UserMessage(_FromSdk):
    id: MessageId
    role: Literal["user"]
    parts: Annotated[
        list[Annotated[TextPart | FilePart, Field(discriminator="type")]],
        Field(min_length=1, max_length=MOST_BLOCKS, fail_fast=True),
    ]

    def as_run(self, chat: str) -> NewRun:
        # A form that sends only a file adds the text of its empty input.
        blocks = [part.block for part in self.parts if not isinstance(part, TextPart) or part.text.strip()]
        return NewRun.model_validate({"prompt": blocks or [self.parts[0].block], "conversation": chat})


class Approval(_FromSdk):
    id: str
    approved: bool | None = None
    reason: Annotated[str | None, Field(max_length=2000)] = None


class ReplyPart(_FromSdk):
    type: str
    id: str | None = None
    text: str = ""
    tool_call_id: str | None = None
    state: str | None = None
    provider_executed: bool | None = None
    input: Any = None
    output: Any = None
    error_text: str | None = None
    approval: Approval | None = None


class _Pending(_FromSdk):
    tool_call_id: str
    hold: int | None = None


class _Metadata(_FromSdk):
    pending: Annotated[list[_Pending], Field(max_length=_MOST_REPLY_PARTS, fail_fast=True)] = []


class AssistantMessage(_FromSdk):
    """The client's copy of a reply. It holds the answers to waiting calls, and shows what the client already has."""

    id: MessageId
    role: Literal["assistant"]
    parts: Annotated[list[ReplyPart], Field(max_length=_MOST_REPLY_PARTS, fail_fast=True)]
    metadata: _Metadata | None = None

    def hold_of(self, call_id: str) -> int | None:
        """Which of the call's questions the client has seen. None if it does not send the metadata back."""
        if not self.metadata:
            return None
        return next((call.hold or 0 for call in self.metadata.pending if call.tool_call_id == call_id), 0)


def named_message(body: Json) -> object:
    """The id of the message to read, or None for the last one."""
    # With `regenerate`, `messageId` names a reply that the client has already dropped, so it is not in `messages`.
    return None if body.get("trigger") == "regenerate-message" else body.get("messageId")


class ChatRequest(StrictBody):
    model_config = ConfigDict(alias_generator=to_camel)

    id: ConversationName
    messages: Annotated[
        list[Annotated[UserMessage | AssistantMessage, Field(discriminator="role")]],
        Field(min_length=1, description="Only one message is read: the one that `messageId` names, or the last."),
    ]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: MessageId | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_history(cls, body: Any) -> Any:
        if not isinstance(body, dict) or not isinstance(messages := body.get("messages"), list):
            return body
        if (name := named_message(body)) is not None:
            messages = [each for each in messages if isinstance(each, dict) and each.get("id") == name]
            if not messages:
                raise ValueError("`messages` must hold the message that `messageId` names. In a long chat, put it last")
        return body | {"messages": messages[-1:]}

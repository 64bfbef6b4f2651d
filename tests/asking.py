"""Tools that ask a question before they do anything."""

from toolbound import Context, ToolError, tool
from toolbound._core.errors import Question
from toolbound._tools.context import answer_to_question

CARD, RESUME = "6222020200112233", "state-kept-by-the-tool"
MESSAGE = f"Ship <b>7</b> and charge {CARD}?\x1b[2J"
SCHEMA = {
    "type": "object",
    "properties": {
        "boxes": {"type": "integer", "minimum": 1, "title": "Boxes", "description": "How many to pack."},
        "speed": {"type": "string", "oneOf": [{"const": "air", "title": "By air"}, {"const": "sea"}], "default": "sea"},
        "insured": {"type": "boolean"},
        "extras": {"type": "array", "items": {"enum": ["wrap", "note"]}},
        "card": {"type": "string", "default": "4111111111111111"},
    },
    "required": ["boxes", "insured"],
}
FORM = {"message": MESSAGE, "schema": SCHEMA}
VISIT = {"message": "Sign in first.", "url": "http://127.0.0.1:9/sign-in?step=1"}


def shipping(made, *questions, **options):
    """A write that asks each question in turn, and then adds the last answer to `made`."""
    questions = questions or (FORM,)

    @tool(sensitive="card", **options)
    def ship(ctx: Context, order: int = 7, card: str = "") -> str:
        """Ship."""
        answer = answer_to_question(ctx)
        if answer and answer.is_declined:
            raise ToolError("The question was declined.")
        if (asked := answer.resume[RESUME] if answer else 0) < len(questions):
            raise Question("It needs an answer.", question=questions[asked], resume={RESUME: asked + 1})
        made.append(answer.content)
        return "shipped"

    return ship

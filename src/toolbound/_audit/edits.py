"""Restores the masked values in an input that a person edited from a masked copy."""

from typing import Any

from toolbound._core.errors import DefinitionError
from toolbound._core.text import parse_container, to_json
from toolbound._core.values import Json
from toolbound._tools.redaction import MASK


def unmasked(edit: Json, real: Json, shown: Json) -> Json:
    """The edited input, with the `real` value in each masked field that was left as `shown`."""
    fields: Json = {}
    for name, value in edit.items():
        was: Any = real.get(name)
        seen: Any = shown.get(name)
        # The model may have sent an object as a JSON string.
        objects = [parse_container(each) if isinstance(each, str) else each for each in (value, was, seen)]
        if seen == was:
            fields[name] = value
        elif value == seen:
            fields[name] = was
        elif all(isinstance(each, dict) for each in objects):
            restored = unmasked(*objects)
            fields[name] = to_json(restored) if isinstance(value, str) else restored
        elif MASK in to_json(value):
            # List items may have been moved or dropped, so we cannot know which value a mask stands for.
            raise DefinitionError(f"`{name}` is changed, and still has a masked part ({MASK}). Give all of its value.")
        else:
            fields[name] = value
    return fields

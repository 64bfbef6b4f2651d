"""Works out an operation's arguments: their schema, and the place of each in the request."""

import re
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

from toolbound._core.errors import DefinitionError
from toolbound._core.text import shorten, to_json
from toolbound._core.values import Json
from toolbound._tools.foreign_schemas import add_note, fields_of, legal_names
from toolbound._tools.schemas import nodes
from toolbound.openapi._document import ApiDocument, Operation, as_object
from toolbound.openapi._schemas import Definitions

FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
PLACEHOLDER = re.compile(r"\{([^{}/]+)\}")
# The kinds of body that can be sent, the best first.
_MEDIA = (
    "application/json",
    "application/merge-patch.json",
    r"(\*|application)/\*|.*[/+]json",
    FORM,
    MULTIPART,
    "text/.*",
)
_IS_IDEMPOTENCY_KEY = re.compile(r"(x-)?idempotency[-_]key", re.IGNORECASE).fullmatch
_STYLES = {"path": ("simple",), "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject")}
_NULL = {"type": "null"}
_OF_PLAIN_OBJECTS = {"$ref", "type", "properties", "required", "additionalProperties", "description", "examples"}


@dataclass(frozen=True)
class Argument:
    """One argument of a tool.

    Attributes:
        place: "path", "query" or "body".
        name: The API's name for it. None stands for the whole body.
        style: One of OpenAPI's styles, or "json".
        keys: The fields that its schema names, if it is an object.
        has_slashes: It may fill several segments of the path.
    """

    place: str
    name: str | None
    schema: Json
    is_required: bool
    style: str = "form"
    explodes: bool = True
    keys: tuple[str, ...] = ()
    has_slashes: bool = False


class RequestBody(NamedTuple):
    """`rest` is the schema of fields that are not named, and `rules` is what the fields must satisfy together."""

    media_type: str
    is_required: bool
    arguments: list[Argument]
    rest: Json | bool = False
    rules: Json | None = None
    note: str = ""


class Inputs:
    def __init__(self, operation: Operation, document: ApiDocument, definitions: Definitions) -> None:
        self._document, self._definitions = document, definitions
        declared = self._declared(operation)
        self.key_header = next((name for at, name in declared if at == "header" and _IS_IDEMPOTENCY_KEY(name)), None)
        in_path = dict.fromkeys(PLACEHOLDER.findall(operation.path))
        found = [self._parameter("path", name, declared.get(("path", name), {})) for name in in_path]
        found += [self._parameter(at, name, source) for (at, name), source in declared.items() if at == "query"]
        self.body = self._body(document.followed(operation.source.get("requestBody"), "`requestBody`"))
        self.arguments = _by_key([*found, *(self.body.arguments if self.body else ())])
        # The model's name for each argument.
        self.legal = legal_names(self.arguments, most=64, also=".")
        self.schema = self._schema(self.legal)

    def _schema(self, legal: dict[str, str]) -> Json:
        properties = {legal[key]: dict(each.schema) for key, each in self.arguments.items()}
        for key, each in self.arguments.items():
            if each.name not in (None, legal[key]):
                add_note(properties[legal[key]], f"This is `{each.name}` in the {each.place}.")
        schema: Json = {"type": "object", "properties": properties}
        if required := [legal[key] for key, each in self.arguments.items() if each.is_required]:
            schema["required"] = required
        schema["additionalProperties"] = self.body.rest if self.body else False
        if self.body and self.body.note:
            schema["description"] = self.body.note
        return self._definitions.complete(schema)

    def _declared(self, operation: Operation) -> dict[tuple[str, str], Json]:
        declared = {}
        for listed in (operation.shared, operation.source.get("parameters")):
            if not isinstance(listed, list | None):
                raise DefinitionError("`parameters` must be a list.")
            for number, each in enumerate(listed or ()):
                source = self._document.followed(each, f"`parameters[{number}]`")
                if source.get("in") not in ("path", "query", "header", "cookie") or source.get("name") in (None, ""):
                    raise DefinitionError(
                        f"`parameters[{number}]` needs a `name`, and an `in` of path, query, header or cookie."
                    )
                declared[source["in"], str(source["name"])] = source
        return declared

    def _parameter(self, place: str, name: str, source: Json) -> Argument:
        style, given = source.get("style") or _STYLES[place][0], source.get("schema", {"type": "string"})
        if style not in _STYLES[place]:
            raise DefinitionError(f"The style `{style}` of the parameter `{name}` is not supported.")
        for media_type, media in as_object(source.get("content"), f"`content` of `{name}`").items():
            style, given = "json" if "json" in media_type else style, as_object(media, media_type).get("schema")
        schema = self._definitions.convert(given)
        if isinstance(source.get("description"), str) and source["description"]:
            schema["description"] = source["description"]
        return Argument(
            place,
            name,
            schema,
            place == "path" or source.get("required") is True,
            style,
            source.get("explode", style == "form") is True,
            tuple(fields_of(schema, self._definitions.resolve)[0]),
            any(isinstance(each, dict) and each.get("x-multi-segment") is True for each in (source, given)),
        )

    def _body(self, source: Json) -> RequestBody | None:
        if not (content := as_object(source.get("content"), "`requestBody.content`")):
            return None
        kinds = {each.partition(";")[0].strip().lower(): each for each in content}
        kind = next((kind for form in _MEDIA for kind in kinds if re.fullmatch(form, kind)), None)
        if kind is None:
            raise DefinitionError(f"Its body is {' or '.join(kinds)}. Only JSON, forms and text can be sent.")
        media = as_object(content[kinds[kind]], f"`{kind}` of `requestBody`")
        schema, is_required = self._definitions.convert(media.get("schema")), source.get("required") is True
        is_form = kind in (FORM, MULTIPART)
        if self._has_file(schema, is_form):
            raise DefinitionError("It uploads a file, which the model cannot give.")
        if "*" in kind:
            kind = "text/plain" if kind == "text/*" else "application/json"
        if kind.startswith("text/") and not kind.endswith("json"):
            schema = schema if schema.get("type") == "string" else {"type": "string"}
        elif body := self._spread(kind, schema, is_required, as_object(media.get("encoding"), "`encoding`")):
            return body
        elif is_form:
            schema = schema | {"type": "object"}
        if isinstance(source.get("description"), str) and source["description"]:
            schema = {"description": source["description"]} | schema
        return RequestBody(kind, is_required, [Argument("body", None, schema, is_required)])

    def _has_file(self, schema: Json, is_form: bool) -> bool:
        inner = nodes(self._definitions.complete(schema)) if is_form else self._definitions.parts(schema)
        return any(
            each.get("format") == "binary"
            or (
                each.get("contentMediaType", "application/json") != "application/json" and "contentEncoding" not in each
            )
            for each in inner
        )

    def _spread(self, kind: str, schema: Json, is_required: bool, encoding: Json) -> RequestBody | None:
        """The body's fields as arguments, if it is an object that names them."""
        parts, resolve = self._definitions.parts(schema), self._definitions.resolve
        properties, required = fields_of(schema, resolve)
        rests = [part["additionalProperties"] for part in parts if "additionalProperties" in part]
        types = {name for part in parts for name in _listed(part.get("type"))}
        if types - {"object", "null"} or not (properties or rests == [False]):
            return None
        arguments = []
        unnamed: Json = {name: {} for name in required if name not in properties}
        for name, part in (properties | unnamed).items():
            how = as_object(encoding.get(name), f"`encoding` of `{name}`")
            field = Argument("body", name, part if isinstance(part, dict) else {}, is_required and name in required)
            if how.get("style") in _STYLES["query"] or "explode" in how:
                style = str(how.get("style", "form"))
                field = replace(field, style=style, explodes=how.get("explode", style == "form") is True)
            arguments += [field] if part is not False else []
        choices = [
            fields_of(branch, resolve)[1] for part in parts for branch in part.get("anyOf", ()) if branch != _NULL
        ]
        note = (
            f"Give one of these sets of fields: {shorten(to_json(choices), 1000)}." if choices and all(choices) else ""
        )
        if required and not is_required:
            note = f"{note} A body needs these fields: {', '.join(required)}.".strip()
        # Most bodies have no rule besides those of their fields, and then one check is enough.
        is_plain = not note and all(part.keys() <= _OF_PLAIN_OBJECTS for part in parts)
        rest = rests[0] if len(rests) == 1 else False
        return RequestBody(
            kind, is_required, arguments, rest, None if is_plain else self._definitions.complete(schema), note
        )


def _listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def _by_key(arguments: list[Argument]) -> dict[str, Argument]:
    """The first with a name keeps it. A later one is called `query_name` or `body_name`."""
    keyed: dict[str, Argument] = {}
    names = {each.name for each in arguments}
    for each in arguments:
        key = name = "body" if each.name is None else each.name
        if key in keyed:
            others = (f"{each.place}_{name}{'_' * n}" for n in count())
            key = next(other for other in others if other not in keyed and other not in names)
        keyed[key] = each
    return keyed

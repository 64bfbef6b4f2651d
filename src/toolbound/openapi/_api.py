"""An API as its user sees it: a document, a choice of operations, and tools."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from toolbound._core.errors import DefinitionError
from toolbound._core.text import printable, shorten
from toolbound._core.values import names
from toolbound._tools.foreign_schemas import legal_names
from toolbound._tools.headers import Headers, preparing
from toolbound._tools.spec import ToolOptions
from toolbound._tools.tool import Tool
from toolbound.openapi._document import ApiDocument, Operation, note_left_out
from toolbound.openapi._http import ApiServer
from toolbound.openapi._inputs import Inputs
from toolbound.openapi._paths import PathTemplate
from toolbound.openapi._schemas import Definitions
from toolbound.openapi._tool import ApiBackend, OperationSpec


class OpenAPI:
    """The operations of an HTTP API that has an OpenAPI 3.0 or 3.1 document, as tools for an agent.

    There is nothing to open or close. Its `tools` work in any agent, thread, event loop or process.

    A tool's arguments are the path and query parameters and the body's fields, without `readOnly` ones. A body with no
    named fields is `body`. If a name occurs twice, the later is `query_NAME` or `body_NAME`, for guards and caps too.
    Operations that share an id get their method added.

    A path argument is refused if it is `.` or `..`, if it spells another path of the document, or if it has a slash and
    its parameter lacks `x-multi-segment: true`. File uploads, `label` and `matrix` parameters, and a `$ref` to another
    file are not supported. A response may have 20 MB after decompression.

    Args:
        spec: The document: a dict, such as FastAPI's `app.openapi()`, or the path of a JSON or YAML file.
        base_url: What goes before each path. No request goes anywhere else, whatever the document's `servers` say.
        allow: The operations to take: a list of their ids or of glob patterns, or `"*"`. One that cannot be a tool
            raises `DefinitionError` if it is named, and is left out with a warning in the log if a pattern matched it.
        options: Options of `tool`, keyed by operation id. Those under `"*"` apply to every tool. By default GET and
            HEAD are reads, and the rest are writes.
        headers: The HTTP headers to send, or a sync or async function `(ctx)` that returns those of this caller. It is
            called just before each call runs. If it raises, nothing is sent.
        prefix: Text to put before each tool name that the model sees.
    """

    def __init__(
        self,
        spec: Mapping[str, Any] | str | os.PathLike[str],
        *,
        base_url: str,
        allow: Iterable[str],
        options: Mapping[str, ToolOptions] | None = None,
        headers: Headers | None = None,
        prefix: str = "",
    ) -> None:
        options, wanted = dict(options or {}), names(allow)
        if not all(isinstance(own, Mapping) for own in options.values()):
            raise DefinitionError('`options` must be keyed by operation id, as in {"search": {"effect": "read"}}.')
        paths: dict[str, list[PathTemplate]] = defaultdict(list)
        backend = ApiBackend(ApiServer(base_url), preparing(headers), paths)
        with _naming(spec):
            document = ApiDocument(spec)
            operations = document.operations()
            chosen = _chosen(operations, wanted, options.keys() - {"*"})
            usable = _with_inputs(chosen, document, wanted)
        for each in operations:
            paths[each.method].append(PathTemplate(each.path))
        legal = legal_names([prefix + each.id for each, _ in usable], most=128)
        self._tools: list[Tool] = []
        for each, inputs in usable:
            own: dict[str, Any] = {**options.get("*", {}), **options.get(each.id, {})}
            self._tools.append(Tool(OperationSpec(each, legal[prefix + each.id], inputs, backend, own)))

    @property
    def tools(self) -> list[Tool]:
        """One tool for each allowed operation, in the document's order."""
        return list(self._tools)


@contextmanager
def _naming(spec: object) -> Iterator[None]:
    try:
        yield
    except DefinitionError as error:
        is_file = isinstance(spec, str | os.PathLike) and ":/" not in str(spec)
        raise DefinitionError(
            printable(f"{shorten(str(spec), 200) if is_file else 'OpenAPI document'}: {error}")
        ) from None


def _chosen(operations: list[Operation], wanted: Collection[str], with_options: Collection[str]) -> list[Operation]:
    ids = [each.id for each in operations]
    if not ids:
        raise DefinitionError("It has no operations under `paths`.")
    if not wanted or not all(isinstance(each, str) for each in wanted):
        raise DefinitionError('`allow` must list operation ids or patterns, or be "*".')
    matches = {each: [each] if each in ids else [id for id in ids if fnmatchcase(id, each)] for each in wanted}
    lacking = [("allow", each) for each in sorted(wanted) if not matches[each]]
    for setting, name in lacking + [("options", each) for each in with_options if each not in ids]:
        near = get_close_matches(str(name), ids, 5) or [id for id in ids if id.startswith(str(name))]
        has = shorten(", ".join(dict.fromkeys([*near, *ids])), 1000)
        raise DefinitionError(f"`{setting}` names `{name}`, which matches no operation id. The ids are: {has}.")
    taken = {id for found in matches.values() for id in found}
    return [each for each in operations if each.id in taken]


def _with_inputs(
    chosen: list[Operation], document: ApiDocument, named: Collection[str]
) -> list[tuple[Operation, Inputs]]:
    """The operations that can be tools. It is an error if a named one cannot, or if none can."""
    definitions, usable, faults = Definitions(document), [], []
    for each in chosen:
        try:
            PathTemplate(each.path).require_sendable()
            usable.append((each, Inputs(each, document, definitions)))
        except (DefinitionError, RecursionError) as error:
            faults.append((each, error if isinstance(error, DefinitionError) else "Its schema is nested too deeply."))
    for each, why in faults:
        if each.id in named or not usable:
            raise DefinitionError(f"The operation {each} cannot be a tool. {why}")
    for each, why in faults:
        note_left_out(f"The operation {each}", why)
    return usable

"""Whatever is public has to keep working. To print the surface: `PYTHONPATH=tests python` and this file."""

import dataclasses
import importlib
import inspect
import typing

import typer
from support import ROOT

from toolbound.cli import app

MODULES = [
    "toolbound",
    "toolbound.history",
    "toolbound.mcp",
    "toolbound.notify",
    "toolbound.openapi",
    "toolbound.middleware",
    "toolbound.service",
    "toolbound.temporal",
    "toolbound.testing",
]
# Users get these from us, and do not construct them.
HANDED_OUT = ("Run", "Conversation", "Stream", "AsyncStream", "Tool", "Request", "Case")


def parameters(name, function):
    yield f"{name}()"
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            yield from (f"{name}(*, {key}=…)" for key in typing.get_args(parameter.annotation)[0].__annotations__)
        elif parameter.name != "self":
            place = position if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else "*"
            # A default such as `Limits()` has lines of its own, and may gain fields.
            default = f"{type(parameter.default).__name__}()" if dataclasses.is_dataclass(parameter.default) else None
            shown = f"{parameter.name}={default}" if default else parameter.replace(annotation=parameter.empty)
            yield f"{name}({place}, {shown})"


def describe(name, value):
    yield name
    if inspect.isfunction(value):
        yield from parameters(name, value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield from (f"{name} < {base.__name__}" for base in value.__mro__[1:-3])
    elif inspect.isclass(value):
        if value.__name__ not in HANDED_OUT:
            yield from parameters(name, value)
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        for key, member in inspect.getmembers(value):
            if not key.startswith("_") and not (issubclass(value, dict) and hasattr(dict, key)):
                yield from (parameters(f"{name}.{key}", member) if callable(member) else [f"{name}.{key}"])


def commands(name, command):
    for parameter in command.params:
        yield from (f"$ {name} {flag}" for flag in parameter.opts)
    for key, part in getattr(command, "commands", {}).items():
        yield f"$ {name} {key}"
        yield from commands(f"{name} {key}", part)


def surface():
    lines = set(commands("toolbound", typer.main.get_command(app)))
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            lines.update(describe(f"{module.__name__}.{name}", getattr(module, name)))
    return sorted(lines)


def test_the_public_surface_is_the_pinned_one():
    assert surface() == (ROOT / "tests" / "public_api.txt").read_text("utf-8").splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")

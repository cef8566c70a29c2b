"""What the configuration classes share: JSON, checks, and options for `click`."""

import dataclasses
import json
from collections.abc import Callable, Collection
from typing import Any, ClassVar, TypeVar

import torch

Fields = dict[str, Any]
_Own = TypeVar("_Own", bound="Record")
Command = TypeVar("Command", bound=Callable[..., Any])

DISTRIBUTIONS = ("normal", "uniform")


def _plain(value: object) -> object:
    if isinstance(value, Record):
        return value.dict()
    if isinstance(value, list):
        return [_plain(element) for element in value]
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return str(value) if isinstance(value, torch.dtype) else value


class Record:
    """The base of dataclasses that go to and from JSON."""

    __dataclass_fields__: ClassVar[Fields]

    @classmethod
    def from_dict(cls: type[_Own], data: Fields) -> _Own:
        return cls(**data)

    @classmethod
    def from_json(cls: type[_Own], data: str | bytes) -> _Own:
        return cls.from_dict(json.loads(data))

    def dict(self) -> Fields:
        return {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self)}

    def json(self, format: bool = False) -> str:
        return json.dumps(self.dict(), indent=2 if format else None, sort_keys=True)


def require_at_least(least: float, **values: float | Collection[float] | None) -> None:
    """Each keyword is a number, a list of them, or None."""
    for name, value in values.items():
        numbers = value if isinstance(value, Collection) else [] if value is None else [value]
        if not all(number >= least for number in numbers):
            raise ValueError(f"`{name}` must be at least {least}, but is {value}")


def require_one_of(choices: Collection[object], **values: object) -> None:
    for name, value in values.items():
        if value is not None and value not in choices:
            raise ValueError(f"`{name}` must be one of {list(choices)}, but is {value!r}")


def with_options(command: Command, options: list[tuple[str, Any, Any, str]]) -> Command:
    """Each option has a flag, a type, a default and its help. `bool` makes a switch, and a list a choice."""
    import click

    for flag, kind, default, text in reversed(options):
        if kind is bool:
            typing: Fields = {"is_flag": True}
        else:
            typing = {"type": click.Choice(kind, case_sensitive=False) if isinstance(kind, list) else kind}
        command = click.option(flag, default=default, help=text, **typing)(command)
    return command

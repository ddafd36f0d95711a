"""Validation of the public API's arguments against their type annotations.

A valid argument is converted to built-in types: a NumPy or torch scalar to a Python one, a path-like to `str`, and a
container to a new list or dict, which later changes to the caller's object do not affect.
"""

import inspect
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, wraps
from importlib import import_module
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from aggnn.errors import InputError

# The reader of external detections validates these, since their types include other libraries' results.
_DETECTION_PARAMETERS = frozenset({"boxes", "names"})
_TYPE_NAMES: dict[Any, str] = {
    NoneType: "None",
    bool: "a bool",
    int: "an integer",
    float: "a number",
    str: "a string",
    os.PathLike: "a path",
    Sequence: "a list",
    Mapping: "a mapping",
}
_MISMATCH = object()


def validate_arguments[**P, R](type_modules: Sequence[str]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator that applies `convert_argument` to each named parameter that a call passes.

    Args:
        type_modules: The modules that define the names in quoted annotations. The first call imports them.
    """

    def decorate_function(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)

        @cache
        def resolve_annotation(name: str) -> Any:
            annotation = signature.parameters[name].annotation
            if not isinstance(annotation, str):
                return annotation
            namespace = {key: value for module in type_modules for key, value in vars(import_module(module)).items()}
            return eval(annotation, namespace | function.__globals__)

        @wraps(function)
        def call_validated(*args: P.args, **kwargs: P.kwargs) -> R:
            bound = signature.bind(*args, **kwargs)
            for name, value in bound.arguments.items():
                is_variadic = signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD
                if not is_variadic and name not in _DETECTION_PARAMETERS:
                    bound.arguments[name] = convert_argument(value, resolve_annotation(name), name)
            return function(*bound.args, **bound.kwargs)

        return call_validated

    return decorate_function


def convert_options(options: Mapping[str, Any], schema: type) -> dict[str, Any]:
    """Apply `convert_argument` to keyword `options`, with the annotations of the TypedDict `schema`."""
    annotations = _get_type_hints(schema)
    if unknown := options.keys() - annotations.keys():
        raise TypeError(f"unknown option {unknown.pop()!r}; the options are {list(annotations)}")
    return {
        name: value if name in _DETECTION_PARAMETERS else convert_argument(value, annotations[name], name)
        for name, value in options.items()
    }


def convert_argument(value: Any, annotation: Any, name: str) -> Any:
    """Convert `value` to the first type of `annotation` that it matches.

    Raises:
        InputError: `value`, or an item of it, matches none. The message names the parameter `name`.
    """
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    alternatives = _list_alternatives(annotation)
    for origin, arguments in alternatives:
        if (result := _convert_value(value, origin, arguments, name)) is not _MISMATCH:
            return result
    *others, last = (
        text
        for origin, arguments in alternatives
        for text in (map(repr, arguments) if origin is Literal else [_TYPE_NAMES.get(origin, f"a {origin.__name__}")])
    )
    raise InputError(f"{name} must be {', '.join(others)}{' or ' * bool(others)}{last}, got {describe_value(value)}")


def describe_value(value: object) -> str:
    """Return the type and an abbreviated, single-line representation of `value`."""
    return "None" if value is None else f"{type(value).__name__} {' '.join(reprlib.repr(value).split())}"


_get_type_hints = cache(get_type_hints)


@cache
def _list_alternatives(annotation: Any) -> tuple[tuple[Any, tuple[Any, ...]], ...]:
    """Flatten the unions in `annotation` to pairs of a type and its type arguments."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        members = arguments[:1] if origin is Annotated else arguments
        return tuple(alternative for member in members for alternative in _list_alternatives(member))
    return ((origin, arguments),)


def _convert_value(value: Any, origin: Any, arguments: tuple[Any, ...], name: str) -> Any:
    """Convert `value` to the type `origin[arguments]`, or return `_MISMATCH`."""
    if origin is Any:  # a setting, which is later validated against the type that its name selects
        if isinstance(value, Mapping):
            return _convert_value(value, Mapping, (str, Any), name)
        if isinstance(value, list | tuple) or hasattr(value, "ndim"):
            return _convert_value(value, Sequence, (Any,), name)
        return os.fsdecode(value) if isinstance(value, os.PathLike) else value
    if origin is Literal:
        return value if isinstance(value, str) and value in arguments else _MISMATCH
    if origin is int or origin is float:
        is_number = isinstance(value, Integral if origin is int else Real) and not isinstance(value, bool)
        return value if is_number else _MISMATCH
    if origin is Sequence:
        if not isinstance(value, Iterable) or isinstance(value, str | bytes | bytearray | Mapping):
            return _MISMATCH
        return [convert_argument(item, arguments[0], f"{name}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, origin):
        return _MISMATCH
    if origin is Mapping:
        key_type, item_type = arguments
        return {
            convert_argument(key, key_type, f"a key of {name}"): convert_argument(item, item_type, f"{name}[{key!r}]")
            for key, item in value.items()
        }
    value = os.fsdecode(value) if origin is os.PathLike else value
    if isinstance(value, str) and "\0" in value:
        raise InputError(f"{name} must not contain a null character, got {describe_value(value)}")
    return value

"""Typed settings: frozen dataclasses that are parsed from YAML and flags, and serialised back to flags."""

import dataclasses
import importlib
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from sslkd.errors import UserError, format_error, prefix_errors, suggest_closest_name

S = TypeVar("S")

BOOLEANS = dict.fromkeys(("true", "t", "1", "yes", "on"), True) | dict.fromkeys(("false", "f", "0", "no", "off"), False)
MAX_YAML_BYTES = 1 << 20


def define_setting(
    default: Any, help: str, *, choices: tuple[str, ...] = (), minimum: float = -math.inf, maximum: float = math.inf
) -> Any:
    """Declare a dataclass field with its help text and allowed values. `default` determines its type."""
    return dataclasses.field(
        default=default, metadata={"help": help, "choices": choices, "low": minimum, "high": maximum}
    )


def to_field_name(key: object) -> str:
    """Normalise a YAML key or a flag name to a dataclass field name."""
    return str(key).strip().lower().replace("-", "_")


def to_flag_name(name: str) -> str:
    """Return the command-line flag of the field `name`."""
    return "--" + name.replace("_", "-")


def update_settings(settings: S, values: object) -> S:
    """Return a copy of `settings` with `values`, a nested mapping of strings or numbers, parsed and validated."""
    if values == "":  # an empty YAML section
        return settings
    if not isinstance(values, Mapping):
        raise UserError("expected 'name: value' settings")
    fields = {field.name: field for field in dataclasses.fields(settings)}  # type: ignore[arg-type]
    changes = {}
    for key, value in values.items():
        name = to_field_name(key)
        if name not in fields:
            raise UserError(f"unknown setting '{key}'; {suggest_closest_name(name, fields)}")
        current = getattr(settings, name)
        with prefix_errors(key):
            is_section = dataclasses.is_dataclass(current)
            changes[name] = update_settings(current, value) if is_section else _parse_field_value(fields[name], value)
    return dataclasses.replace(settings, **changes)  # type: ignore[type-var]


def build_layered_settings(
    build_settings: Callable[[dict[str, Any]], S], files: Mapping[Path, Mapping[str, Any]], flags: Mapping[str, Any]
) -> S:
    """Build settings from `files` overridden by `flags`. An error is attributed to `files` unless `flags` cause it."""
    try:
        return build_settings(merge_mappings(*files.values(), flags))
    except UserError as error:
        message = str(error)
    try:
        build_settings(merge_mappings(flags))
    except UserError as error:
        if str(error) == message:
            raise
    raise UserError(f"{', '.join(map(str, files))}: {message}")


def _parse_field_value(field: dataclasses.Field, value: Any) -> Any:
    value_type = type(field.default)
    if value_type is tuple:
        items = value if isinstance(value, list | tuple) else filter(str.strip, str(value).split(","))
        return tuple(_parse_scalar(str, field.metadata, item) for item in items)
    return _parse_scalar(value_type, field.metadata, value)


def _parse_scalar(value_type: type, constraints: Mapping[str, Any], value: Any) -> Any:
    if isinstance(value, Mapping | list):
        raise UserError("expected a single value")
    text = str(value).strip()
    if value_type is bool:
        if text.lower() not in BOOLEANS:
            raise UserError(f"'{text}' is neither true nor false")
        return BOOLEANS[text.lower()]
    if value_type is str:
        if constraints["choices"] and text.lower() not in constraints["choices"]:
            raise UserError(f"'{text}' is not one of {', '.join(constraints['choices'])}")
        return text.lower() if constraints["choices"] else text
    try:
        number = value_type(text)
    except ValueError:
        raise UserError(f"'{text}' is not {'an integer' if value_type is int else 'a number'}") from None
    if not (constraints["low"] <= number <= constraints["high"] and abs(number) != math.inf):
        raise UserError(f"{text} is outside the range {constraints['low']:g} to {constraints['high']:g}")
    return number


def merge_mappings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested mappings recursively, with normalised keys. Later `layers` override earlier ones."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            name = to_field_name(key)
            if isinstance(value, Mapping):
                previous = result.get(name)
                value = merge_mappings(previous if isinstance(previous, Mapping) else {}, value)
            result[name] = value
    return result


def parse_assignment(text: str) -> dict[str, Any]:
    """Parse an assignment such as 'student.hidden=128' into a nested mapping."""
    path, separator, value = text.partition("=")
    if not separator:
        raise UserError(f"--set {text}: expected NAME=VALUE, such as student.hidden=128")
    nested: Any = value
    for key in reversed(path.split(".")):
        nested = {key: nested}
    return nested


def extract_options(settings: Any, options_class: type[S]) -> S:
    """Build an `options_class` from the fields of `settings` that have the same names."""
    fields = dataclasses.fields(options_class)  # type: ignore[arg-type]
    return options_class(**{field.name: getattr(settings, field.name) for field in fields})


def format_flags(settings: Any, base: Any) -> list[str]:
    """Return the command-line flags for the fields in which `settings` differs from `base`."""
    return [
        f"{to_flag_name(name)}={format_value(value)}"
        for name, value in vars(settings).items()
        if value != getattr(base, name)
    ]


def format_value(value: object) -> str:
    """Format a setting's `value` in command-line syntax."""
    if isinstance(value, tuple):
        return ",".join(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def load_yaml(path: Path) -> dict[str, Any]:
    """Load a YAML settings file with scalars as strings, avoiding YAML's implicit typing (010 is 8, 1e-3 is text)."""
    import yaml

    class UniqueKeyLoader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            seen_names = set()
            for key, _ in node.value:
                if not isinstance(key, yaml.ScalarNode) or to_field_name(key.value) in seen_names:
                    raise UserError(f"{path}:{key.start_mark.line + 1}: this key is given twice, or is not a name")
                seen_names.add(to_field_name(key.value))
            return super().construct_mapping(node, deep)

    if path.stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{path}: larger than the limit of 1 MiB for a settings file")
    try:
        values = yaml.load(path.read_bytes(), UniqueKeyLoader) or {}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        raise UserError(f"{path}:{line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path}: not valid YAML: {format_error(error)}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path}: expected YAML with 'name: value' lines")
    return values


def find_source_file(name: str) -> Path:
    """Return the source file of the module in `name`, a 'module:Class' reference, without importing that module."""
    from importlib.util import find_spec

    with suppress(ImportError, ValueError):
        spec = find_spec(name.partition(":")[0])
        if spec and spec.origin:
            return Path(spec.origin)
    raise UserError(f"{name}: there is no such module; install it, or add its directory to PYTHONPATH")


def import_subclass(name: str, base_class: type) -> Any:
    """Import the class `name`, a 'module:Class' reference, and check that it is a subclass of `base_class`."""
    find_source_file(name)
    module_name, _, class_name = name.partition(":")
    imported_class = getattr(importlib.import_module(module_name), class_name, None)
    if not (isinstance(imported_class, type) and issubclass(imported_class, base_class)):
        base_name = f"{base_class.__module__}.{base_class.__name__}"
        raise UserError(f"{name}: expected module:Class, naming a subclass of {base_name}")
    return imported_class

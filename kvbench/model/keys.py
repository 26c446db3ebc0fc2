"""Typed values from a config, with errors that name the key."""

from kvbench.errors import BadInput


def table(config: dict, key: str) -> dict:
    value = config.get(key) or {}
    if not isinstance(value, dict):
        raise BadInput(f"{key} is {value!r} and must be an object")
    return value


def flag(config: dict, key: str, default: bool = False) -> bool:
    value = config.get(key, default)
    if value not in (True, False, None):
        raise BadInput(f"{key} is {value!r} and must be true or false")
    return bool(value)


def number(config: dict, key: str, default: float | None = None, zero: bool = False) -> float:
    value = config.get(key)
    if value is None:
        if default is None:
            raise BadInput(f"{key} is missing")
        return default
    if isinstance(value, bool) or not isinstance(value, int | float) or not (0 < value < 1e30 or (zero and not value)):
        raise BadInput(f"{key} is {value!r} and must be a positive number")
    return float(value)


def count(config: dict, key: str, default: int | None = None, most: int = 2**30, least: int = 1) -> int:
    value = number(config, key, default, zero=not least)
    if value != int(value) or value > most:
        raise BadInput(f"{key} is {value:g} and must be a whole number up to {most}")
    return int(value)

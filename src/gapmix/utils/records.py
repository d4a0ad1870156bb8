"""The registry of the classes that a model file may contain, and of their keys in the file."""

from collections.abc import Callable

RECORDS: dict[str, type] = {}
TAGS: dict[type, str] = {}
_ATTRIBUTES_BY_CLASS: dict[type, dict[str, str]] = {}


def stored[Class: type](tag: str | None, keys: str = "", /, **attributes: str) -> Callable[[Class], Class]:
    """Return a class decorator that registers the class for model files.

    Only the tag and the keys belong to the file format, so classes and attributes can be renamed. Saving raises an
    error if a registered attribute does not exist, unless `persistence.codec.OPTIONAL_KEYS` lists its key.

    If the class has a method `validate_state`, loading calls it. It must raise `ValueError` for contents that would be
    unsafe in a kernel, which checks no bounds.

    Parameters
    ----------
    tag : str or None
        The class's name in the file. None for a base class, whose subclasses inherit its keys.
    keys : str
        The space-separated keys that have the same name as their attribute.
    **attributes : str
        The attribute name of each other key.
    """

    def register_class(cls: Class) -> Class:
        _ATTRIBUTES_BY_CLASS[cls] = {key: key for key in keys.split()} | attributes
        if tag is not None:
            if RECORDS.setdefault(tag, cls).__module__ != cls.__module__:
                raise TypeError(f"Two classes have the tag {tag!r}.")
            TAGS[cls] = tag
        return cls

    return register_class


def get_stored_keys(cls: type) -> dict[str, str]:
    """Return the attribute name of each stored key of `cls`, including the inherited keys."""
    return {key: name for base in cls.__mro__[::-1] for key, name in _ATTRIBUTES_BY_CLASS.get(base, {}).items()}


def require_invariant(condition: object, message: str) -> None:
    """Raise ``ValueError(message)`` unless `condition` is true. `load` reports it as a damaged file."""
    if not condition:
        raise ValueError(message)

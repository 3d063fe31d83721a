"""The warning, and pieces of wording that several messages share."""

import difflib
from collections.abc import Iterable


class DiffspecWarning(UserWarning):
    """Never raised: this library gives no warnings of its own, but errors.

    The name stays so that a warning filter which names it goes on working.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", jds.DiffspecWarning)
    """


def place(label: str, path: str) -> str:
    """Names a spot in a tree, such as "argument 0 at 'layers.0.weight'"."""
    return f"{label} at {path!r}" if path else label


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a wrong one."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.0)
    if not nearest:
        return "There is none to choose from."
    return f"Did you mean {nearest[0]!r}?"


def unknown_field(cls: type, name: str, known: Iterable[str]) -> ValueError:
    return ValueError(
        f"{cls.__name__} has no field {name!r}, which its declaration names. "
        f"{suggest(name, known)} Declare only attributes that its instances store."
    )


def array_in_static(cls: type, what: str) -> TypeError:
    return TypeError(
        f"{what} of {cls.__name__} holds an array, but static data is part of the treedef, where "
        "JAX compares and caches it. Make the field a constant or structure buffer, or store a "
        "tuple."
    )


def static_is_a_child(cls: type, name: str) -> ValueError:
    return ValueError(
        f"{cls.__name__} declares {name!r} static, but its own flatten makes that field a child. "
        "Move the field into the aux data of that flatten, or drop it from static= to make it a "
        "constant."
    )

"""The base of every result: plain data that prints well in a terminal and in Jupyter."""

from __future__ import annotations

from elbowroom import _native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Record:
    """Gives the keys of a JSON object as attributes."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("_") or name not in self._fields:
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
            return self._fields[name]

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._fields})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self._fields)})"

    def to_json(self) -> str:
        import json

        return json.dumps(self._fields)

    def to_dict(self) -> dict[str, Any]:
        """A copy, of plain types only."""
        import json

        fields: dict[str, Any] = json.loads(self.to_json())
        return fields


class Result(Record):
    """A record that prints as text or HTML. Its JSON is parsed on first use, so making one starts no collection."""

    def __init__(self, shown: _native.Shown) -> None:
        self._json, self._text, self._html = shown.json, shown.text, shown.html
        self._parsed: dict[str, Any] | None = None

    @property
    def _fields(self) -> dict[str, Any]:  # type: ignore[override]
        import json

        if self._parsed is None:
            self._parsed = json.loads(self._json)
        return self._parsed

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._html


def shown(fields: dict[str, Any], *parts: str | list[list[str]]) -> _native.Shown:
    """Each part is a line, or a table with its header first."""
    import json

    return _native.Shown(json.dumps(fields), list(parts))

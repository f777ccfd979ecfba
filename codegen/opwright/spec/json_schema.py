"""The JSON Schema of each kind of spec file, for editors. It covers keys and shapes, not text."""

import json
from typing import Any

from opwright.spec.keys import FILES, Choice, Items, Key, Pairs, Section, Shape

# An editor reads `1` and `off` as YAML's number and bool, where the checker reads text.
_TEXT = ["string", "number", "boolean", "null"]
_ONE = {"type": _TEXT}
_SEVERAL = {"type": [*_TEXT, "array"], "items": _ONE}
_SCALARS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("text", "name"), _ONE),
    **dict.fromkeys(("texts", "names", "words"), _SEVERAL),
    "bool": {"type": ["boolean", "string", "null"]},
    "any": {},
}


def _property(key: Key) -> dict[str, Any]:
    return {"description": key.doc, **_schema(key.shape)}


def _schema(shape: Shape) -> dict[str, Any]:
    match shape:
        case Choice(options=options):
            return {"enum": [*options, *[False] * ("off" in options), None]}
        case Section(keys=keys, required=required):
            return {
                "type": ["object", "null"],
                "properties": {name: _property(key) for name, key in keys.items()},
                **({"required": list(required)} if required else {}),
                "additionalProperties": False,
            }
        case Pairs(value=value):
            return {"type": ["object", "null"], "additionalProperties": _schema(value)}
        case Items(item=item):
            return {"type": ["array", "null"], "items": _schema(item)}
        case tuple():
            return {"anyOf": list(map(_schema, shape))}
    return _SCALARS[shape]


def schema_files() -> dict[str, str]:
    """The text of each schema, by its file name."""
    heading = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return {
        f"{role}.schema.json": json.dumps(
            {**heading, "title": f"Opwright's {role}.yaml", **_schema(shape)}, indent=1
        )
        + "\n"
        for role, shape in FILES.items()
    }

"""The JSON Schema of each kind of spec file, for editors. It covers keys and shapes, not text."""

import json
from typing import Any

from opwright.spec.keys import FILES, Choice, Items, Pairs, Section, Shape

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


def _schema(shape: Shape) -> dict[str, Any]:
    match shape:
        case Choice(options=options):
            return {"enum": [*options, *[False] * ("off" in options), None]}
        case Section(keys=keys, required=required):
            described = {n: {"description": k.doc, **_schema(k.shape)} for n, k in keys.items()}
            return {
                "type": ["object", "null"],
                "properties": described,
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
    heading, files = {"$schema": "http://json-schema.org/draft-07/schema#"}, {}
    for role, shape in FILES.items():
        schema = {**heading, "title": f"Opwright's {role}.yaml", **_schema(shape)}
        files[f"{role}.schema.json"] = json.dumps(schema, indent=1) + "\n"
    return files

"""What is derived from the schema: the JSON Schema for editors, and tables of keys."""

import json
from typing import Any

from pydantic import BaseModel

from flowrt.spec import dialect, gql_ingest
from flowrt.spec.schema import SECTIONS, FlowFile

_VARIABLE = {"type": "string", "pattern": r"\$"}


def json_schema() -> dict[str, Any]:
    schema = FlowFile.model_json_schema()
    for model in (schema, *schema["$defs"].values()):
        for name, field in model.get("properties", {}).items():
            # Any value may be a variable, whose type an editor cannot know.
            about = {key: field.pop(key) for key in ("description", "default") if key in field}
            model["properties"][name] = {"anyOf": [field, _VARIABLE], **about}
    for block in gql_ingest.BLOCKS:
        schema["properties"][block] = {"type": "object", "description": "As in gql-ingest."}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def key_tables() -> str:
    return "\n".join(f"## {title}\n\n{key_table(model)}" for title, model in SECTIONS.items())


def key_table(model: type[BaseModel]) -> str:
    lines = ["| key | default | meaning |", "|---|---|---|"]
    for name, field in model.model_fields.items():
        plain = isinstance(field.default, str | int | float)
        default = "required" if field.is_required() else ""
        default = f"`{json.dumps(field.default)}`".replace('"', "") if plain else default
        lines.append(f"| `{field.alias or name}` | {default} | {field.description} |")
    return "\n".join(lines) + "\n"


def jina_table() -> str:
    lines = ["| where | Jina's keys | in flowrt |", "|---|---|---|"]
    for where, keys in dialect.KEYS.items():
        groups: dict[str, list[str]] = {}
        for name, meaning in keys.items():
            if isinstance(meaning, dialect.Refused):
                effect = f"refused: {meaning.instead}"
            else:
                effect = f"the same as `{meaning}`" if meaning else "no effect"
            groups.setdefault(effect, []).append(f"`{name}`")
        lines += [
            f"| {where} | {', '.join(names)} | {effect} |" for effect, names in groups.items()
        ]
    return "\n".join(lines) + "\n"

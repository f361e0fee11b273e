"""What the first release's clients can decode, frozen as a schema."""

import json

import jsonschema

from support import ROOT

SCHEMA = json.loads((ROOT / "tests/rules/version1/schema.json").read_text())


def can_read(data, name="Reply"):
    return jsonschema.Draft202012Validator(SCHEMA | {"$ref": f"#/$defs/{name}"}).is_valid(data)

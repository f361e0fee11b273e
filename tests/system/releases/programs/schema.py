"""Prints all the JSON that the installed clients decode, as a schema with one definition to a line.

Run by the first release, it gives tests/rules/version1/schema.json.
"""

import json

import msgspec

from gpuquota.quota import instructions, messages

_, definitions = msgspec.json.schema_components([messages.Reply, instructions.Terminate])
lines = [f"{json.dumps(name)}: {json.dumps(definition)}" for name, definition in definitions.items()]
print('{"$defs": {', ",\n".join(lines), "}}", sep="\n")

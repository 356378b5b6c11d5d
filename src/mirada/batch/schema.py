"""Checks answers against the schema: one may have been cut short, and a server may have ignored the schema."""

import json

from mirada.batch.records import JobError, Json, Row

_SHOWN = 200


class Schema:
    def __init__(self, schema: Json) -> None:
        # The import is slow, and most jobs have no schema.
        import jsonschema  # type: ignore[import-untyped]
        from referencing import Registry

        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            kind.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise JobError(f"--schema is not valid at {error.json_path}: {error.message[:_SHOWN]}") from None
        self._validator = kind(schema, registry=Registry())  # An empty registry fetches nothing.

    def apply(self, row: Row) -> None:
        """Sets its `json` or its `error`."""
        try:
            value = json.loads(row.text or "")
            json.dumps(value, allow_nan=False)
        except (ValueError, RecursionError):
            row.error = "the answer is not JSON"
            if row.finish_reason == "length":
                row.error += ": it was cut short, and --max-tokens allows more"
            return
        if fault := next(self._validator.iter_errors(value), None):
            row.error = f"the answer does not fit the schema at {fault.json_path}: {fault.message[:_SHOWN]}"
        else:
            row.json = value

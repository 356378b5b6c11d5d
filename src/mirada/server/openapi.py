"""The OpenAPI description, made from the routes' own types."""

import functools
import inspect
import re
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

import mirada
from mirada.server.context import RequestContext
from mirada.server.errors import ErrorReply
from mirada.server.http.form import FORM_TYPE
from mirada.server.route import Route
from mirada.server.service import Service

Json = dict[str, Any]

_PARAMETER = re.compile(r"\{(\w+)(:\w+)?\}")
_ERRORS = {
    400: "The request is refused; `param` names the field.",
    401: "The API key is missing or wrong.",
    403: "The request comes from a web page whose origin is not allowed.",
    404: "There is no such model.",
    408: "The body arrived too slowly.",
    413: "The body is too large.",
    429: "The queue is full. `Retry-After` says when to try again.",
    503: "The server is shutting down, or its engine has stopped.",
}


def with_description(routes: Sequence[Route]) -> list[Route]:
    """These routes, and one more that describes them all."""

    @functools.cache
    def described() -> Json:
        return describe(everything)

    async def openapi(service: Service, context: RequestContext) -> Json:
        """This description."""
        return described()

    everything = [*routes, Route("GET", "/openapi.json", openapi, reply=Json)]
    return everything


def describe(routes: Sequence[Route]) -> Json:
    declared = [kind for route in routes for kind in (route.body, route.reply, route.event) if kind]
    kinds = dict.fromkeys([ErrorReply, *declared])
    found, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds], ref_template="#/components/schemas/{model}"
    )
    schemas = {kind: {"schema": schema} for (kind, _), schema in found.items()}
    paths: dict[str, Json] = {}
    for route in routes:
        path = _PARAMETER.sub(r"{\1}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Mirada", "version": mirada.__version__},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}, {}],
    }


def _operation(route: Route, schemas: dict[Any, Json]) -> Json:
    content = {}
    if route.reply:
        content["text/plain" if route.reply is str else "application/json"] = schemas[route.reply]
    if route.or_text:
        content["text/plain"] = {"schema": {"type": "string"}}
    if route.event:
        data = {
            "type": "string",
            "contentMediaType": "application/json",
            "contentSchema": schemas[route.event]["schema"],
        }
        fields = {"event": {"type": "string"}, "data": {"anyOf": [{"const": "[DONE]"}, data]}}
        # OpenAPI 3.1 has no word for a stream's items. Tools read this schema as that of one event.
        content["text/event-stream"] = {"schema": {"type": "object", "properties": fields, "required": ["data"]}}
    failure = {"application/json": schemas[ErrorReply]}
    operation: Json = {
        "summary": (inspect.getdoc(route.handler) or "").partition("\n")[0],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name, _ in _PARAMETER.findall(route.path)
        ],
        "responses": {
            "200": {"description": "The reply.", "content": content},
            **{str(status): {"description": text, "content": failure} for status, text in _ERRORS.items()},
        },
    }
    if route.body:
        kind = FORM_TYPE if route.body.is_form else "application/json"
        operation["requestBody"] = {"required": True, "content": {kind: schemas[route.body]}}
    return operation

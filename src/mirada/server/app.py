"""Puts the routes together."""

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from mirada.core.errors import MiradaError
from mirada.server.errors import error_response
from mirada.server.openapi import with_description
from mirada.server.operation import Operation
from mirada.server.playground import model
from mirada.server.playground.files import file_routes
from mirada.server.routes import (
    audio,
    chat,
    completions,
    embeddings,
    experts,
    monitoring,
    responses,
    sglang,
    tokens,
    utility,
)
from mirada.server.service import Service

_GROUPS = (chat, completions, responses, embeddings, audio, sglang, experts, tokens, utility, monitoring, model)
ROUTES = with_description([route for group in _GROUPS for route in group.ROUTES])


def create_app(service: Service) -> ASGIApp:
    routes = [routing.Route(route.path, route.endpoint(service), methods=[route.method]) for route in ROUTES]
    app = Starlette(
        routes=[*routes, *file_routes()],
        exception_handlers=dict.fromkeys((MiradaError, HTTPException, Exception), error_response),
    )
    app.router.redirect_slashes = False
    return Operation(app, service)

"""The ASGI application: answers, then access, then admission, then the routes."""

from collections.abc import Mapping
from dataclasses import dataclass

from fastapi import FastAPI
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from embedgauge.errors import MethodNotAllowedError, NotFoundError, unknown_name
from embedgauge.server.access import AccessMiddleware
from embedgauge.server.admission import AdmissionMiddleware
from embedgauge.server.answers import AnswerMiddleware
from embedgauge.server.openapi import describe
from embedgauge.server.probe_routes import probes_router
from embedgauge.server.routes import router
from embedgauge.server.state import AppState


@dataclass(frozen=True)
class _KnownRoutesMiddleware:
    """Starlette's own 404 and 405 are no problems, and its Allow lists only one route's methods."""

    app: ASGIApp
    methods: Mapping[str, list[str]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path not in self.methods:
            raise NotFoundError(unknown_name("path", path, self.methods))
        if scope["method"] not in self.methods[path]:
            raise MethodNotAllowedError(f"{path} takes {' or '.join(self.methods[path])}")
        await self.app(scope, receive, send)


def create_app(parts: AppState) -> FastAPI:
    """For HTTP only: whoever serves it starts and stops `parts`."""
    app = FastAPI(
        title="embedgauge",
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        swagger_ui_parameters={"tryItOutEnabled": True},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.parts = parts
    app.include_router(router)
    app.include_router(probes_router(parts.probes))
    app.add_route("/", lambda request: RedirectResponse("docs"), include_in_schema=False)
    document = describe(app)
    app.openapi = lambda: document  # type: ignore[method-assign]
    methods = {path: ["GET"] for path in ("/", "/docs", "/openapi.json")} | {
        path: sorted(map(str.upper, operations)) for path, operations in document["paths"].items()
    }
    # The last one added sees a request first.
    app.add_middleware(AdmissionMiddleware, parts.queue, parts.settings)
    app.add_middleware(_KnownRoutesMiddleware, methods)
    app.add_middleware(AccessMiddleware, parts.tokens, parts.settings.guard_metrics)
    app.add_middleware(AnswerMiddleware, parts.metrics, parts.monitor, methods)
    return app

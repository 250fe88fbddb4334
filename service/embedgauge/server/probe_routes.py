"""The routes that list probes and reset one."""

from fastapi import APIRouter, Request
from pydantic import Field

from embedgauge.probes.service import Probes
from embedgauge.server.openapi import DELETE_ERRORS, query_parameters
from embedgauge.server.requests import RouteQuery
from embedgauge.wire.options import Name
from embedgauge.wire.probes import ProbeList


class ResetQuery(RouteQuery):
    name: Name = Field(description="The probe's name")


def probes_router(probes: Probes) -> APIRouter:
    router = APIRouter()

    @router.get("/probes")
    async def list_probes() -> ProbeList:
        """Each probe with its last run: the scores and the verdict, or why it failed."""
        return probes.list_probes()

    @router.delete(
        "/probes/reference",
        status_code=204,
        responses=DELETE_ERRORS,
        openapi_extra={"parameters": query_parameters(ResetQuery)},
    )
    async def reset_probe(request: Request) -> None:
        """Forgets the reference run and runs the probe. Its next good run is the new reference."""
        await probes.reset(ResetQuery.of(request.scope).name)

    return router

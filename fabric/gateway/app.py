"""The aiohttp application: every route of the gateway, and the middleware before them."""

from collections.abc import Mapping

from aiohttp import web

from fabric import tracing
from fabric.core.session import Session
from fabric.gateway import middleware, openapi
from fabric.gateway.auth import Authenticator
from fabric.gateway.batches.scheduler import BatchScheduler
from fabric.gateway.connections import ConnectionManager
from fabric.gateway.files.service import FileService
from fabric.gateway.keepalive import KeepAlive
from fabric.gateway.limits import TenantLimits
from fabric.gateway.monitor import Monitor
from fabric.gateway.routes import console
from fabric.gateway.routes.admin import AdminRoutes
from fabric.gateway.routes.batches import BatchRoutes
from fabric.gateway.routes.files import FileRoutes
from fabric.gateway.routes.health import HealthRoutes
from fabric.gateway.routes.inference import InferenceRoutes
from fabric.gateway.routes.jobs import JobRoutes
from fabric.gateway.routes.models import ModelRoutes
from fabric.gateway.settings import GatewaySettings
from fabric.gateway.source import SourceFactory


def create_app(
    settings: GatewaySettings,
    session: Session,
    auth: Authenticator,
    connections: ConnectionManager,
    keep_alive: KeepAlive,
    pipelines: Mapping[str, SourceFactory],
    files: FileService,
    scheduler: BatchScheduler,
) -> web.Application:
    monitor = Monitor(session, tenant_metrics=settings.tenant_metrics)
    limits = TenantLimits(settings, connections.max_requests)
    health = HealthRoutes(session, monitor)
    models = ModelRoutes(session, pipelines)
    jobs = JobRoutes(session, auth, limits, keep_alive)
    admin = AdminRoutes(session, auth, limits)
    inference = InferenceRoutes(session, auth, limits, keep_alive, models, pipelines, monitor)

    app = web.Application()
    app.add_routes(
        [
            *inference.routes(),
            web.get("/v1/models", models.index, allow_head=False),
            web.get("/v1/models/{name:.+}", models.show, allow_head=False),
            *jobs.routes(),
            *admin.routes(),
            *console.routes(),
            *FileRoutes(files, limits).routes(),
            *BatchRoutes(files, limits, scheduler.wake).routes(),
            web.get("/health", health.live),
            web.get("/ready", health.ready),
            web.get("/metrics", health.metrics),
            web.get("/openapi.json", openapi.serve),
        ]
    )

    need_no_key = {health.live, health.ready, health.metrics, console.serve, openapi.serve}

    # Outermost first. What is switched off is left out, and so costs a request nothing.
    if tracer := tracing.tracer():
        app.middlewares.append(middleware.tracing(tracer))
    if settings.cors_origins:
        app.middlewares.append(middleware.cors(settings.cors_origins))
    app.middlewares.extend(
        [
            middleware.errors(monitor),
            middleware.shutdown(connections, exempt={health.live, health.metrics}),
            # `jobs.stream` authenticates for itself, because a job's ticket opens it as well as a key.
            middleware.auth(auth, exempt={*need_no_key, jobs.stream}),
        ]
    )
    return app

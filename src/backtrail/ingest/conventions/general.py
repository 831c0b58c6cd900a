"""Reads OpenTelemetry's general attributes, of spans and of resources."""

from backtrail.ingest.conventions.attributes import Convention

CONVENTION = Convention(
    names={
        "user": ["user.id", "enduser.id", "user.email"],
        "session": ["session.id"],
        "service": ["service.name"],
        "env": ["deployment.environment.name", "deployment.environment"],
        "version": ["service.version", "vcs.ref.head.revision"],
        "error_type": ["error.type"],
        "host": ["server.address"],
    },
    # Hosts, paths and headers do not explain a decision and may be private, so they are not stored.
    ignored=(
        *("server.", "client.", "net.", "network.", "host.", "process.", "thread.", "code.", "otel."),
        *("http.request.header.", "http.response.header.", "http.host", "http.server_name", "http.flavor"),
        *("http.scheme", "url.scheme", "http.user_agent", "user_agent.", "span.kind", "internal."),
    ),
)

"""Maps each error to its HTTP status, for the server and its clients."""

from backtrail.errors import BacktrailError, Conflict, Denied, Expired, NotFound, StoreUnavailable, TooLarge

STATUSES: dict[type[BacktrailError], int] = {
    BacktrailError: 400,
    Denied: 403,
    NotFound: 404,
    Conflict: 409,
    Expired: 410,
    TooLarge: 413,
    StoreUnavailable: 503,
}

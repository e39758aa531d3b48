"""The errors for which the server rejects a well-formed request."""

from errorbar.errors import InputError


class NotFoundError(InputError):
    pass


class ConflictError(InputError):
    pass


class PayloadTooLargeError(InputError):
    pass


class TooManyRequestsError(InputError):
    pass


class ForbiddenError(InputError):
    pass

"""Errors that a user can act on. Their messages never contain a token or a salt."""


class KvauditError(Exception):
    """The base of all expected errors. The command line exits with `exit_code`."""

    exit_code: int


class InputError(KvauditError):
    """A file, option or scheme is wrong. The message names the file, the line and the cause."""

    exit_code = 2


class NotEnoughEvidence(KvauditError):
    """There is too little evidence to act safely. The message says what is missing."""

    exit_code = 3


class OperationFailed(KvauditError):
    """A disk or operating system error, such as a full disk or a denied permission."""

    exit_code = 4


def missing_extra(feature: str, extra: str) -> InputError:
    return InputError(
        f"{feature} needs the `{extra}` extra: in a clone of kvaudit, run pip install '.[{extra}]'"
    )

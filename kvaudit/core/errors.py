"""Failures that a user can act on. No message holds a token or a salt."""


class KvauditError(Exception):
    """Base of every expected failure; `exit_code` is what the command line returns for it."""

    exit_code: int


class InputError(KvauditError):
    """A file, option or scheme is wrong. The message names the file, the line and the cause."""

    exit_code = 2


class NotEnoughEvidence(KvauditError):
    """The evidence does not justify the operation. The message says what would."""

    exit_code = 3


class OperationFailed(KvauditError):
    """The disk or the operating system refused."""

    exit_code = 4


def missing_extra(feature: str, extra: str) -> InputError:
    return InputError(
        f"{feature} needs the `{extra}` extra: in a clone of kvaudit, run pip install '.[{extra}]'"
    )

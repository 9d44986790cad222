"""The errors that the command line turns into an exit status and one message."""


class UsageError(ValueError):
    """The usage or the input is wrong. The command line exits with status 2."""


class Inconclusive(UsageError):
    """Raised when a check found no wrong result, but could not confirm the results either.

    An inconclusive check is not a pass. Every check raises this error in that situation, and the command line then
    exits with status 3. It is a subclass of `ValueError`.
    """


class NotSharded(Inconclusive):
    """Nothing in a step is on several devices, so there is no sharding to check."""


class NothingTested(RuntimeError):
    """Nothing could be tested, or the environment is broken. The command line exits with status 3."""

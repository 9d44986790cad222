"""The errors that the command line turns into an exit status and one message."""


class UsageError(ValueError):
    """Wrong usage or input: exit 2."""


class Inconclusive(UsageError):
    """Nothing was verified: no result is wrong, but none could be confirmed. That is not a pass.

    Every check raises it for that, and the command line exits with 3. It is a `ValueError`.
    """


class NotSharded(Inconclusive):
    """A step has nothing on several devices."""


class NothingTested(RuntimeError):
    """Nothing could be tested, or the environment is broken: exit 3."""

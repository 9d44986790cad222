"""The errors that the command line turns into an exit status and one message."""


class UsageError(ValueError):
    """Wrong usage or input: exit 2."""


class CouldNotTell(UsageError):
    """No result could be confirmed, and none is wrong. That is not a pass."""


class NotSharded(UsageError):
    """A step has nothing on several devices."""


class NothingTested(RuntimeError):
    """Nothing could be tested, or the environment is broken: exit 3."""

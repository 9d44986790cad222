"""Runs a watched program a second time, and pairs its calls with those of the first run."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from .orders import Orders
from .program import Ending, run_program
from .spool import Caught, Spool


@dataclass
class Baseline:
    """The second run of a program: the calls that were caught in it, and how it ended."""

    calls: list[Caught]
    ending: Ending

    @property
    def devices(self) -> int:
        return max((caught.devices for caught in self.calls), default=1)

    def take_partner(self, caught: Caught) -> Caught | str:
        """Remove and return the call with the same function and number, or return why there is none.

        Each process numbers its own calls.
        """
        same_function = [other for other in self.calls if other.function == caught.function]
        for other in same_function:
            if other.number == caught.number and other.file("ending").exists():
                self.calls.remove(other)
                return other
        if why_not := next((other.why_not for other in same_function if other.why_not), ""):
            return f"in the baseline, {why_not}"
        if any(other.number == caught.number for other in same_function):
            return f"in the baseline, its call number {caught.number} did not return"
        return f"it cannot be compared, because the baseline made no call number {caught.number} of it"


def needs_a_partner(caught: Caught) -> bool:
    return not caught.function.is_op and caught.file("ending").exists()


def run_baseline(
    arguments: Sequence[str],
    orders: Orders,
    calls: Sequence[Caught],
    devices: int | None,
    seconds: float | None,
    tell: Callable[[str], None],
) -> Baseline:
    """Run the program again, and copy the partners of the first run's `calls`.

    `orders` must name a new folder. The program's output goes to stderr, since stdout belongs to the first run.
    """
    wanted = defaultdict(list)
    for caught in filter(needs_a_partner, calls):
        wanted[caught.function.key].append(caught.number)
    spool, orders = Spool(orders.folder), replace(orders, wanted=dict(wanted))
    tell("running the baseline")
    ending = run_program(arguments, orders, devices, seconds, tell, stdout=sys.stderr.fileno())
    return Baseline(spool.take(), ending)

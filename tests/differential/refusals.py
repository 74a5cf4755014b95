"""How the reference model says that ckavg must refuse a command."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cause:
    """One reason to refuse."""

    kinds: str  # The error kinds that fit, separated by spaces.
    words: tuple  # The message must contain one of these: an option that was given, or the cause.

    def explains(self, error):
        return error["kind"] in self.kinds.split() and any(
            word in error["message"] for word in self.words
        )


class Refusal(Exception):
    """Holds every cause that applies, since the manual does not say which ckavg reports first."""

    def __init__(self, causes):
        super().__init__(causes)
        self.causes = list(causes)


def refusal(kinds, *words):
    return Refusal([Cause(kinds, words)])


class Causes(list):
    """Gathers the causes that independent checks find."""

    def add(self, kinds, *words):
        self.append(Cause(kinds, words))

    def attempt(self, function, *arguments):
        """Returns the function's result, or records its refusal and returns None."""
        try:
            return function(*arguments)
        except Refusal as refused:
            self.extend(refused.causes)
            return None

    def raise_if_any(self):
        if self:
            raise Refusal(self)

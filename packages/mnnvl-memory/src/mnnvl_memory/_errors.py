"""The errors that every package of the stack raises."""


class SetupError(RuntimeError):
    """A collective set-up step failed. Every rank of the group raises it, with the same text.

    The text is `reason`, followed by `remedy` if there is one.
    """

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}. {remedy}" if remedy else reason)
        self.reason = reason
        self.remedy = remedy


class InvalidSetupError(SetupError, ValueError):
    """A collective set-up step failed because of an argument."""


class PeerMismatchError(RuntimeError):
    """Ranks disagree on something that must be equal on all of them."""


class PeerTimeoutError(TimeoutError, RuntimeError):
    """A peer did not arrive in time. The workspace stays failed until it is recovered."""

    def __init__(self, peer: int, phase: str, round: int, timeout_sec: float) -> None:
        super().__init__(
            f"rank {peer} did not arrive within {timeout_sec:g} s in the {phase} phase of round "
            f"{round}; it is lost, late, or itself waiting for a rank that is"
        )
        self.peer = peer
        self.phase = phase
        self.round = round
        self.timeout_sec = timeout_sec

    def __reduce__(self) -> tuple[type, tuple[int, str, int, float], dict[str, object]]:
        return type(self), (self.peer, self.phase, self.round, self.timeout_sec), self.__dict__


class TransferError(RuntimeError):
    """The fabric reported that a write to a peer failed."""


class BuildError(RuntimeError):
    """Kernels are needed and cannot be compiled."""

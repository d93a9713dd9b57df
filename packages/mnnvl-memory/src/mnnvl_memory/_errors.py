"""The errors that every package of the stack raises."""


class SetupError(RuntimeError):
    """A collective set-up step failed. Every rank of the group raises it.

    The text is `reason`, followed by `remedy` if there is one. It is the same on all ranks, unless
    `rank_lost` is set.
    """

    #: Whether the ranks could not finish the step together. They can then agree on no fallback,
    #: and need a new communicator.
    rank_lost = False

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}. {remedy}" if remedy else reason)
        self.reason = reason
        self.remedy = remedy


class InvalidSetupError(SetupError, ValueError):
    """A collective set-up step failed because of an argument."""


class PeerMismatchError(RuntimeError):
    """Ranks disagree on something that must be equal on all of them."""


class PeerTimeoutError(TimeoutError, RuntimeError):
    """A peer did not arrive in time. The workspace stays failed until it is recovered.

    `peer` is its number in the workspace's group, which `recover` takes, and -1 if the transport
    does not say. The message has `global_peer`, its number in the whole job, and ends with `note`.
    """

    def __init__(
        self,
        peer: int,
        phase: str,
        round: int,
        timeout_sec: float,
        global_peer: int | None = None,
        note: str = "",
    ) -> None:
        self.global_peer = peer if global_peer is None else global_peer
        who = "a rank" if peer < 0 else f"rank {self.global_peer}"
        super().__init__(
            f"{who} did not arrive within {timeout_sec:g} s in the {phase} phase of round "
            f"{round}; it is lost, late, or itself waiting for a rank that is{note}"
        )
        self.peer = peer
        self.phase = phase
        self.round = round
        self.timeout_sec = timeout_sec
        self._note = note

    def __reduce__(self) -> tuple[type, tuple[object, ...], dict[str, object]]:
        wait = self.peer, self.phase, self.round, self.timeout_sec
        return type(self), (*wait, self.global_peer, self._note), self.__dict__


class TransferError(RuntimeError):
    """The fabric reported that a write to a peer failed."""


class BuildError(RuntimeError):
    """Kernels are needed and cannot be compiled."""

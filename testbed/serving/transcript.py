"""What the client has been told of one sequence."""

from dataclasses import dataclass, field

from testbed.serving.stops import Stop, Stops


@dataclass(slots=True, eq=False)
class Transcript:
    """Only watched jobs have one as they run. The others' tokens are read once, when they end."""

    stops: Stops
    tokens: list[int] = field(default_factory=list)
    stop: Stop | None = None
    # The streamer's cursors.
    sent_tokens: int = 0
    sent_pieces: int = 0

"""Values as people read them."""

from distq.evaluate.wording import identity, printable, stored_size

__all__ = ["duration", "identity", "printable", "stored_size"]


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"

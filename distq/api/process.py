"""What a program that uses distq gets once: a prepared device, and a logger."""

import functools
import logging

from distq import backend
from distq.backend import device
from distq.events import Event, Info, Notice

log = logging.getLogger("distq")


@functools.cache
def prepare_device() -> None:
    device.keep_freed_buffers()
    if slow := backend.prepare():
        log.warning(slow)


def tell(event: Event) -> None:
    match event:
        case Notice(text):
            log.warning("%s", text)
        case Info(text):
            log.info("%s", text)
        case _:
            log.debug("%s", event)

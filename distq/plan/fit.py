"""`--fit`: turn a Mac's memory into the size to aim for."""

from dataclasses import replace

from distq.errors import UsageError
from distq.events import Info, Listener, amount
from distq.plan import macs, planning
from distq.plan.macs import CacheSize
from distq.settings import BITS, QuantizeSettings
from distq.tracing.model import TracedModel


def resolved(settings: QuantizeSettings, source: TracedModel, report: Listener) -> QuantizeSettings:
    """The settings with a size target in place of --fit, or with the most bits if those fit."""
    if settings.fit_bytes is None:
        return settings
    network, finest = source.network, replace(settings, fit=None, bits=max(BITS))
    precisions = planning.precisions_of(finest, source)
    cache, usable = CacheSize.of(source, precisions), macs.room_on(settings.fit_bytes)
    context = cache.within(settings.context)
    room = usable - cache.most_at(context)
    whole = ", the model's whole context," * (context < settings.context)
    sums = (
        f"A Mac of {settings.fit} has {amount(usable)} for a model, and {context:,} tokens{whole} "
        f"take up to {amount(cache.most_at(context))} of that"
    )
    if precisions.stored_bytes(network) <= room:
        report(Info(f"{sums}. So {max(BITS)} bits fit."))
        return finest
    aimed = replace(settings, fit=None, target_size=f"{max(room, 0) // 1000}kB")
    unlimited = planning.precisions_of(replace(aimed, target_size="1000TB"), source)
    if (least := unlimited.leanest.stored_bytes(network)) > room // 1000 * 1000:
        smallest = macs.in_words(macs.fitting(least, cache))
        raise UsageError(
            f"{sums}, but this model needs at least {amount(least)}. At that size it fits "
            f"{smallest}. Give such a --fit and --context."
        )
    report(Info(f"{sums}. So the checkpoint may have {amount(room)}."))
    return aimed

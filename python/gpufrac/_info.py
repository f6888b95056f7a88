"""What `query` returns."""

from __future__ import annotations

from dataclasses import dataclass

from . import _abi
from ._abi import Cause, Priority, Source


@dataclass(frozen=True)
class Refusal:
    """A request for memory that was refused, or would have been in `observe` mode."""

    cause: Cause
    """The limit that it met:

    - "quota": the tenant's quota, which a subtenant shares with its parent.
    - "subtenant": the smaller quota of this process, or of an ancestor inside the tenant.
    - "grants": what the daemon's grants to others leave of the card.
    - "card": the card itself.
    - "unknown": the shim is too old to say, or too new for this package.
    """
    source: Source | None = None
    """Where that limit was set, if it is a quota."""
    requested_bytes: int | None = None
    """None if only the driver knew."""
    used_bytes: int | None = None
    """What was held of that limit at the time."""
    limit_bytes: int | None = None


@dataclass(frozen=True)
class Info:
    """This process's tenant on one GPU, at one moment."""

    tenant: str
    card_bytes: int
    """The whole GPU's memory."""
    quota_bytes: int
    """The size of the GPU that the tenant sees."""
    used_bytes: int
    """What all the tenant's processes hold, contexts included."""
    process_bytes: int
    """This process's part of that."""
    refusals: int
    """Allocations refused to the tenant's living processes."""
    last_refusal: Refusal | None
    """This process's last refusal on this GPU, if it has had one."""
    gpu_time_ns: int
    """Only rises. Its rate is the share received."""
    throttled_ns: int
    """Time that the tenant's launches have waited."""
    share: float
    """The part of the GPU's time that it is due; 0 if it isn't metered."""
    limit: float
    """The most that it may have; 1 if there is no ceiling."""
    priority: Priority
    is_observing: bool
    """Limits are only counted against, not enforced."""
    is_swappable: bool
    """The tenant's memory may be moved to the host."""
    is_swapped_out: bool
    """This process's memory is there now."""
    swapped_out_bytes: int
    """The part of `used_bytes` that is there now."""
    swap_outs: int
    swap_ins: int
    swap_time_ns: int
    """Time that those swaps took, both ways."""


def read_info(found: _abi.Struct) -> Info:
    return Info(
        tenant=found.tenant.decode(errors="replace"),
        card_bytes=found.card_bytes,
        quota_bytes=found.quota_bytes,
        used_bytes=found.used_bytes,
        process_bytes=found.process_bytes,
        refusals=found.refusals,
        last_refusal=_read_refusal(found),
        gpu_time_ns=found.gpu_time_ns,
        throttled_ns=found.throttled_ns,
        share=found.share,
        limit=found.limit,
        priority=_abi.PRIORITIES.get(found.priority, "normal"),
        is_observing=bool(found.is_observing),
        is_swappable=bool(found.is_swappable),
        is_swapped_out=bool(found.is_swapped_out),
        swapped_out_bytes=found.swapped_out_bytes,
        swap_outs=found.swap_outs,
        swap_ins=found.swap_ins,
        swap_time_ns=found.swap_time_ns,
    )


def _read_refusal(found: _abi.Struct) -> Refusal | None:
    if found.refusal_cause == _abi.REFUSAL_NONE:
        return None
    if found.refusal_cause == _abi.REFUSAL_UNKNOWN:
        return Refusal("unknown") if found.refusals else None
    return Refusal(
        cause=_abi.CAUSES.get(found.refusal_cause, "unknown"),
        source=_abi.SOURCES.get(found.refusal_source),
        requested_bytes=found.refusal_bytes or None,
        used_bytes=found.refusal_used_bytes,
        limit_bytes=found.refusal_limit_bytes,
    )

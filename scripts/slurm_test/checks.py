"""The checks, in their order. Each starts with idle nodes, the four hooks and no daemon."""

from . import faults, limits, reports

CHECKS = [
    limits.shares,
    limits.steps,
    limits.environment,
    limits.whole,
    limits.unlike,
    limits.heterogeneous,
    limits.mig,
    limits.adopted,
    limits.container,
    faults.cancel,
    faults.requeue,
    faults.broken,
    faults.controller,
    reports.report,
    reports.usage,
    reports.guide,
    limits.ceiling,
    limits.constrained,
    limits.private_tmp,
    faults.missed_epilog,
    reports.doctor,
    faults.restart,
]

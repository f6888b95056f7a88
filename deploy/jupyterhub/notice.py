"""The PYTHONSTARTUP file of a kernel that has no GPU: the first cell shows why.

It runs in the user's own Python and namespace, so it leaves no name behind.
"""


def _gpufrac_notice() -> None:
    import os
    import sys

    notice = os.environ.pop("JUPYTER_GPU_NOTICE", None)
    if notice is None or "get_ipython" not in globals():
        return
    events = globals()["get_ipython"]().events

    def show(_cell: object) -> None:
        events.unregister("pre_run_cell", show)
        print(notice, file=sys.stderr, flush=True)

    events.register("pre_run_cell", show)


_gpufrac_notice()
del _gpufrac_notice

"""Importing this makes ringops the backend of Paddle's CPU build, for its groups and its collective operators.

    import ringops.paddle

    paddle.distributed.init_parallel_env()

It comes before `init_parallel_env` or `fleet.init`. The first import compiles a small library, and keeps it.
"""

# That library is `_shim/`, which calls `_group` and `_kernels`. `_patches` and `_faults` edit Paddle's Python.

from ._support import check_support

__all__: list[str] = []


def _install() -> None:
    check_support()
    from . import _faults, _fleet_util, _job, _kernels, _patches
    from ._edit import Edits

    edits = Edits()
    _patches.make_groups(edits)
    _patches.make_rings(edits)
    _patches.allow_averages(edits)
    _patches.allow_the_cpu(edits)
    _patches.allow_sharding(edits)
    _patches.name_refusals(edits)
    _faults.mend_faults(edits)
    _fleet_util.serve_fleet_util(edits)
    edits.apply()
    _job.shim.register_kernels(_kernels.run)
    _job.shim.add_ring(0)


_install()

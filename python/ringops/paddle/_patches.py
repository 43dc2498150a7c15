"""Changes to Paddle's Python: where it makes groups and rings, and where it insists on an accelerator."""

import time
from datetime import timedelta
from typing import Any

import paddle
from paddle.distributed import collective

from .._errors import UnavailableError
from . import _job
from ._edit import Edits, find
from ._order import wait_for_all

_SHARDING = "distributed.fleet.meta_parallel.sharding.group_sharded"


def _new_group(*_: Any, pg_options: Any, group_id: int = 0, **_nccl: Any) -> Any:
    members, timeout = pg_options or (range(paddle.distributed.get_world_size()), None)
    if timeout is None or timeout is collective._default_timeout:
        timeout = _job.default_timeout()
    if not isinstance(timeout, timedelta):
        raise TypeError(f"a group's timeout is a datetime.timedelta, not {timeout!r}")
    return _job.new_process_group(group_id, members, timeout)


def _join_before_the_store() -> None:
    """Rank 0 gets a head start, since a client of Paddle's store that finds no server sleeps for 3 s."""
    _job.joined()
    time.sleep(0.05 if paddle.distributed.get_rank() else 0)


def _declare_fleet_ring(ring_id: int, role_maker: Any, endpoints: list[str]) -> None:
    _job.declare_ring(ring_id, list(map(role_maker._get_trainer_endpoints().index, endpoints)))


def _refuse_if(is_asked: bool, message: str) -> None:
    if is_asked:
        raise UnavailableError(message)


def make_groups(edits: Edits) -> None:
    for module in ("distributed.collective", "distributed.parallel"):
        edits.set(module, _new_process_group_impl=_new_group)
    edits.replace(
        "distributed.parallel:init_parallel_env",
        {
            # It is the only name with which Paddle goes on to make a group on the CPU.
            "os.environ.get('PADDLE_DISTRI_BACKEND', 'auto')": "'gloo'",
            # Paddle's store would wait for a missing rank without naming it.
            "default_store = core": "_join(); default_store = core",
            # In a static graph, the rest would connect Gloo.
            "node_num = {": "return None; {",
        },
        _join=_join_before_the_store,
    )
    edits.replace("distributed.collective:new_group", {"pg_options=None": "pg_options=(ranks, timeout)"})


def make_rings(edits: Edits) -> None:
    """For static graphs. The CPU build lacks the operators with which a startup program would make them."""
    edits.replace(
        "distributed.collective:new_group",
        {
            'raise AssertionError("no cuda device found")': "_declare_ring(ring_id, ranks)",
            # All ranks would wait here until the ring is connected.
            "paddle.distributed.all_reduce(tmp, sync_op=True)": "return gp",
        },
        _declare_ring=_job.declare_ring,
    )
    edits.replace(
        "distributed.fleet.meta_optimizers.common:CollectiveHelper._init_communicator",
        {'raise ValueError(..."comm_id..."...)': "_declare_ring(ring_id, self.role_maker, endpoints)"},
        _declare_ring=_declare_fleet_ring,
    )
    # The ring of the tensor-parallel layers has the id 0, even in a program that is never minimised.
    edits.replace(
        "distributed.fleet.fleet:Fleet.init",
        {"mp_ring_id, mp_group_ranks\n": "mp_ring_id, mp_group_ranks); _declare_ring(0, mp_group_ranks"},
        _declare_ring=_job.declare_ring,
    )
    declare = "_get_global_env().rank in self.ranks and _declare_ring(ring_id, self.ranks)"
    edits.replace(
        "distributed.auto_parallel.static.process_group:ProcessGroup.instantiate",
        {"genv = _get...self._is_instantiate = True": f"{declare}; self._is_instantiate = True"},
        _declare_ring=_job.declare_ring,
    )


def allow_averages(edits: Edits) -> None:
    """Without NCCL, Paddle would scale a tensor and sum it, which is wrong for integers and for reduce_scatter."""
    for name in ("all_reduce", "reduce_scatter"):
        edits.replace(
            f"distributed.communication.{name}:{name}", {"paddle.base.core.nccl_version() < 21000": "False"}
        )
    edits.replace(
        "distributed.communication.reduce:is_avg_reduce_op_supported", {"return False": "return True"}
    )


def allow_the_cpu(edits: Edits) -> None:
    edits.set("distributed.parallel:ParallelEnv", _device_id=0)
    edits.replace(
        "device:synchronize",
        {"raise TypeError(...)\n        )": "_wait_for_all()"},
        _wait_for_all=wait_for_all,
    )
    edits.replace(
        "distributed.fleet.utils.hybrid_parallel_util:broadcast_input_data",
        {'assert (...Place")(dev_idx)': "place = paddle.CPUPlace()"},
    )
    recompute = "distributed.fleet.recompute.recompute_hybrid"
    edits.replace(f"{recompute}:_HPRecomputeFunction.forward", {"'gpu:' in paddle.get_device()": "True"})
    edits.replace(f"{recompute}:_HPRecomputeFunction.backward", {".cuda(device_id)": ""})
    edits.replace(f"{recompute}:_merge_activation", {".cuda()": ""})
    fusion = "distributed.fleet.utils.tensor_fusion_helper"
    alignments = find(f"{fusion}:alignment")
    edits.set(fusion, alignment=alignments | {"cpu": alignments["gpu"]})
    edits.replace(f"{fusion}:get_current_device_type", {'"unknown"': '"cpu"'})


def allow_sharding(edits: Edits) -> None:
    no_offload = "device = 'cpu'; _refuse_if(offload, 'offload=True needs an accelerator to offload from')"
    for path, changes in {
        "distributed.sharding.group_sharded:group_sharded_parallel": {'assert (...device now"': "pass"},
        f"{_SHARDING}_optimizer_stage2:GroupShardedOptimizerStage2.__init__": {
            'assert (\n            core.is_compiled...supported now"': no_offload,
            'int(paddle.get_device().split(":")[1])': "0",
        },
        f"{_SHARDING}_stage2:GroupShardedStage2.__init__": {
            "_default_device = device": "_default_device = 'cpu'"
        },
        f"{_SHARDING}_stage3:GroupShardedStage3.__init__": {
            'assert (\n            core.is_compiled...CustomDevice."': no_offload
        },
        # On the CPU these make no copy, and the parameter's memory is released next.
        f"{_SHARDING}_stage3:_device2cpu": {"trans_param.cpu()": "trans_param.clone()"},
        f"{_SHARDING}_storage:ParamStorage._add_param_as_view": {"param.cpu()": "param.clone()"},
        f"{_SHARDING}_utils:cvt_to_device": {"supported_custom_devices = ": "return x; "},
        f"{_SHARDING}_utils:GroupShardedClipGrad._dygraph_clip": {
            'int(self._device.split(":")[1])': "0",
            "global_norm_var.cuda(dev_id)": "global_norm_var",
        },
    }.items():
        edits.replace(path, changes, _refuse_if=_refuse_if)


def name_refusals(edits: Edits) -> None:
    """Paddle fails at these too, but does not say why."""
    in_pir = (
        '_refuse_if(paddle.framework.in_pir_mode(), "Fleet\'s static optimizer needs FLAGS_enable_pir_api=0")'
    )
    edits.replace(
        "distributed.fleet.fleet:Fleet._minimize_impl",
        {"self.origin_main_program = loss": f"{in_pir}; self.origin_main_program = loss"},
        _refuse_if=_refuse_if,
    )
    on_cpu = (
        '_refuse_if(not core.is_compiled_with_cuda(), "Fleet\'s static pipeline needs a GPU; use dygraph")'
    )
    edits.replace(
        "incubate.optimizer.pipeline:PipelineOptimizer.minimize",
        {"main_block = loss.block": f"{on_cpu}; main_block = loss.block"},
        _refuse_if=_refuse_if,
    )

"""A rank's two programs, in each of Paddle's representations. Only copies of them are ever changed."""

from pathlib import Path
from typing import Any

from ._errors import InvalidError

# A program with one of these is a stage of a pipeline, and has only some of the model's variables.
TRANSFERS = {"send_v2", "recv_v2", "p_send", "p_recv", "partial_send", "partial_recv"}


class ProgramDescJob:
    suffix = ".pdmodel"

    def __init__(self, main: Any, startup: Any) -> None:
        # Fleet's pipeline leaves the whole model in the programs, and attaches the rank's stage.
        pipeline = main._pipeline_opt or {}
        self.whole = main
        self.main = pipeline.get("section_program", main)
        self.startup = (startup._pipeline_opt or {}).get("startup_program", startup)
        self.micro_batches: int = pipeline.get(
            "num_microbatches", pipeline.get("standalone_opt", {}).get("num_micro_batches", 1)
        )

    def state(self) -> list[str]:
        """The persistable tensors that a step takes over from the one before."""
        block, written, names = self.main.global_block(), set[str](), set[str]()
        for op in block.ops:
            names |= set(op.input_arg_names) - written
            written |= set(op.output_arg_names)
        variables = [block.var(name) for name in sorted(names) if block.has_var(name)]
        return [each.name for each in variables if each.persistable and _is_dense(each)]

    def scheduled_rate(self) -> dict[str, Any]:
        import numpy

        scheduler = getattr(self.whole, "lr_scheduler", None)
        if scheduler is None or not self.main.global_block().has_var(scheduler._var_name):
            return {}
        variable = self.main.global_block().var(scheduler._var_name)
        return {variable.name: numpy.full(variable.shape, scheduler(), _dtype_name(variable))}

    def save_main(self, path: Path, fetch_list: list[Any]) -> None:
        import paddle

        desc = _copy_desc(self.main)
        block = desc.block(0)
        ops = [block.op(index) for index in range(block.op_size())]
        used = {name for op in ops for name in op.input_arg_names() + op.output_arg_names()}
        fetched = [op.input("X")[0] for op in ops if op.type() == "fetch"]
        wanted = [each if isinstance(each, str) else each.name for each in fetch_list]
        for name in wanted:
            if name not in used and not any(op.type() in TRANSFERS for op in ops):
                raise _absent(name)
        added = [
            name for name in dict.fromkeys(wanted + self.state()) if name in used and name not in fetched
        ]
        holder = block.var(b"fetch")
        holder.set_type(paddle.base.core.VarDesc.VarType.FETCH_LIST)
        holder.set_persistable(True)
        for column, name in enumerate(added, len(fetched)):
            op = block.append_op()
            op.set_type("fetch")
            op.set_input("X", [name])
            op.set_output("Out", ["fetch"])
            op._set_attr("col", column)
        path.write_bytes(desc.serialize_to_string())

    def save_startup(self, path: Path) -> None:
        path.write_bytes(_copy_desc(self.startup).serialize_to_string())


class PirJob:
    suffix = ".json"

    def __init__(self, main: Any, startup: Any, micro_batches: int = 1) -> None:
        self.main, self.startup, self.micro_batches = main, startup, micro_batches

    @classmethod
    def of_engine(cls, engine: Any, startup: Any) -> "PirJob":
        plan = engine._job_plan
        job = cls(engine.main_program, startup, 1 if plan is None else plan.micro_batch_num())
        if startup is None:
            job.startup = job.local_startup(engine.get_dist_startup_program(engine._mode))
        return job

    def local_startup(self, whole: Any) -> Any:
        """What an engine's startup program does for this rank's optimiser.

        Its parameters are only stand-ins, with whole shapes: their values come from the dynamic model.
        """
        import paddle

        startup, state = whole.clone(), _state(self.main)
        paddle.base.libpaddle.pir.apply_dist2dense_pass(startup)
        for op in reversed(startup.global_block().ops):
            if op.name() == "builtin.shadow_output":
                value = state.get(op.attrs()["output_name"])
                is_needed = value is not None and value.shape == op.operand_source(0).shape
            else:
                is_needed = not all(result.use_empty() for result in op.results())
            if not is_needed:
                op.erase()
        return startup

    def state(self) -> list[str]:
        """The persistable tensors that a step takes over from the one before."""
        return list(_state(self.main))

    def scheduled_rate(self) -> dict[str, Any]:
        import numpy

        scheduler, name = getattr(self.main, "lr_scheduler", None), getattr(self.main, "lr_name", None)
        if scheduler is None or name is None:
            return {}
        value = self.main.lr_var
        return {name: numpy.full(value.shape, scheduler(), _dtype_name(value))}

    def save_main(self, path: Path, fetch_list: list[Any]) -> None:
        import paddle

        copy = self.main.clone()
        ops = copy.global_block().ops
        fetched = [op.str_attr("name") for op in ops if op.name() == "pd_op.fetch"]
        results: dict[str, Any] = {}
        for position, wanted in enumerate(fetch_list):
            results |= self._find(wanted, ops, f"fetch{position}")
        with paddle.pir_utils.IrGuard(), paddle.static.program_guard(copy):
            _declare_keyword_arguments(copy)
            results |= _state(copy)
            for column, name in enumerate((name for name in results if name not in fetched), len(fetched)):
                paddle._pir_ops.fetch(results[name], name, column)
        _save_pir(copy, path)

    def _find(self, wanted: Any, copied_ops: list[Any], fallback: str) -> dict[str, Any]:
        """A value of the main program in its copy, under its own name if it has one."""
        for op, copied in zip(self.main.global_block().ops, copied_ops, strict=True):
            for value, copy in zip(op.results(), copied.results(), strict=True):
                names = value._names if value.initialized() else []
                if wanted in names if isinstance(wanted, str) else wanted.is_same(value):
                    return {wanted if isinstance(wanted, str) else next(iter(names), fallback): copy}
        if any(op.name().removeprefix("pd_op.") in TRANSFERS for op in copied_ops):
            return {}
        raise _absent(wanted)

    def save_startup(self, path: Path) -> None:
        _save_pir(self.startup.clone(), path)


def _absent(wanted: Any) -> InvalidError:
    return InvalidError(f"fetch_list has `{wanted}`, which the main program does not use")


def _copy_desc(program: Any) -> Any:
    """Without the call stacks, which quote the user's source and are most of the file."""
    import paddle

    desc = paddle.base.core.ProgramDesc(program.desc)
    for block in map(desc.block, range(desc.num_blocks())):
        for op in map(block.op, range(block.op_size())):
            op.remove_attr("op_callstack")
    return desc


def _state(program: Any) -> dict[str, Any]:
    block, keys = program.global_block(), {"builtin.parameter": "parameter_name", "pd_op.data": "name"}
    inputs = {op.str_attr(keys[op.name()]): op.result(0) for op in block.ops if op.name() in keys}
    inputs |= block.kwargs()
    return {name: value for name, value in inputs.items() if value.persistable and not value.use_empty()}


def _declare_keyword_arguments(copy: Any) -> None:
    """Gradient merging keeps its sums in these. Paddle 3.3 saves their uses but not them, so they become data."""
    import paddle

    block = copy.global_block()
    for name, argument in block.kwargs().items():
        paddle.pir.set_insertion_point(block.ops[0])
        data = paddle._pir_ops.data(name, argument.shape, argument.dtype, paddle.base.core.Place())
        data.persistable = argument.persistable
        argument.replace_all_uses_with(data)
        block.erase_kwarg(name)
    paddle.pir.reset_insertion_point_to_end()


def _save_pir(copy: Any, path: Path) -> None:
    import paddle

    for op in copy.global_block().ops:
        # Paddle 3.3 cannot write these attributes of a parameter, and its own passes put them there.
        if op.name() == "builtin.parameter":
            for name in ("chunk_id", "op_role"):
                op.erase_attr(name)
    paddle.base.core.serialize_pir_program(copy, str(path))


def _is_dense(variable: Any) -> bool:
    """The type has one name in Paddle 2 and another in Paddle 3."""
    return variable.type.name in ("LOD_TENSOR", "DENSE_TENSOR")


def _dtype_name(variable: Any) -> str:
    import paddle

    return str(paddle.base.data_feeder.convert_dtype(variable.dtype))

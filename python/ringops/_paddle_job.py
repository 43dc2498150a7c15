"""Saving a Paddle job for `ringops check` and `ringops run`. Paddle is imported only by the call."""

import os
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ._errors import InvalidError
from ._paddle_programs import PirJob, ProgramDescJob

PROCESS_GROUPS = "paddle.distributed.auto_parallel.static.process_group"
BACKEND_JOB = "ringops.paddle._job"


def save_paddle_job(
    folder: str | os.PathLike[str],
    main: Any = None,
    startup: Any = None,
    *,
    feed: Mapping[str, Any] | None = None,
    fetch_list: Iterable[Any] = (),
) -> None:
    """Saves this rank's part of a Paddle job, and changes nothing in the job. Every rank calls it.

    The files are `main{rank}` and `startup{rank}` (.pdmodel, or .json for PIR), `rings{rank}.toml` and
    `inputs{rank}.npz`. The last holds `feed`, and whatever values the main program's persistable
    variables have by now. A run returns those variables, after `fetch_list`. A PIR value with no name
    is called `fetch0`, `fetch1` and so on, by its place in that list.

    In PIR, auto_parallel takes its weights from the dynamic model and shards them outside any program.
    They and the sharded optimiser state are only in `inputs{rank}.npz`.

    Args:
        folder: It is made if need be.
        main: A static program after `minimize`, a prepared auto_parallel `Engine`, or the model from
            `paddle.distributed.to_static`. The default is Paddle's default main program.
        startup: The default is the engine's, or else Paddle's default startup program.
        feed: Arrays by name, as for `Executor.run`.
        fetch_list: Variables or their names. Those of other pipeline stages are passed over.
    """
    import numpy
    import paddle

    job = _job_of(main, startup)
    if job.micro_batches > 1:
        warnings.warn(
            f"Paddle runs {job.micro_batches} micro-batches for each update, and `ringops run` only one",
            stacklevel=2,
        )
    inputs = _current_values(job) | {name: numpy.asarray(value) for name, value in (feed or {}).items()}
    rank = paddle.distributed.get_rank()
    Path(folder).mkdir(parents=True, exist_ok=True)
    # No earlier file is replaced until all the new ones are whole.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving") as staging:
        job.save_main(Path(staging, f"main{rank}{job.suffix}"), list(fetch_list))
        job.save_startup(Path(staging, f"startup{rank}{job.suffix}"))
        Path(staging, f"rings{rank}.toml").write_text(_rings(rank))
        _save_arrays(Path(staging, f"inputs{rank}.npz"), inputs)
        for file in list(Path(staging).iterdir()):
            file.replace(Path(folder, file.name))


def _job_of(main: Any, startup: Any) -> PirJob | ProgramDescJob:
    import paddle

    # The model from to_static holds an engine.
    engine = getattr(main, "_engine", main)
    if hasattr(engine, "_has_prepared"):
        if not engine._has_prepared.get(engine._mode):
            raise InvalidError("it has no programs yet: call the engine's prepare() or the model's train()")
        if getattr(engine, "_in_pir_mode", False):
            return PirJob.of_engine(engine, startup)
        main, startup = engine.main_program, engine.startup_program if startup is None else startup
    main = paddle.static.default_main_program() if main is None else main
    startup = paddle.static.default_startup_program() if startup is None else startup
    for kind, job in ((paddle.base.framework.Program, ProgramDescJob), (paddle.pir.Program, PirJob)):
        if isinstance(main, kind) and isinstance(startup, kind):
            if not main.global_block().ops:
                raise InvalidError("the main program is empty: build it first, in static mode")
            return job(main, startup)
    found = " and ".join(f"{type(each).__module__}.{type(each).__name__}" for each in (main, startup))
    raise TypeError(f"expected an engine, or two static programs of one kind, not {found}")


def _current_values(job: PirJob | ProgramDescJob) -> dict[str, Any]:
    import numpy
    import paddle

    values = {}
    for name in job.state():
        variable = paddle.static.global_scope().find_var(name)
        if variable is not None and variable.get_tensor()._is_initialized():
            values[name] = numpy.array(variable.get_tensor())
    # Paddle's executor feeds a scheduled rate before each run, so the scope has the previous one.
    return values | job.scheduled_rate()


def _save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """`numpy.savez` would take an array named `file` for its own argument."""
    import numpy

    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                numpy.save(member, array, allow_pickle=False)


def _rings(rank: int) -> str:
    """The rings that were made outside the programs. Ring 0 needs no entry if it is all ranks."""
    import paddle

    groups = list(paddle.distributed.collective._get_group_map().values())
    if PROCESS_GROUPS in sys.modules:
        groups += sys.modules[PROCESS_GROUPS].get_all_process_groups()
    rings = {group.id: [int(member) for member in group.ranks] for group in groups}
    del rings[0]
    # With our backend, Fleet's rings are not in the startup program either.
    if BACKEND_JOB in sys.modules:
        rings |= sys.modules[BACKEND_JOB].members_of
    lines = [f"{ring} = [{ranks}]\n" for ring, ranks in sorted(rings.items()) if rank in ranks]
    return "version = 1\n[rings]\n" + "".join(lines)

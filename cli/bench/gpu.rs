//! Times what the host adds to small pieces of work on a GPU.

use serde_json::json;

use super::{Row, batch_times, median, median_times, time_calls};
use crate::engine::nccl::bare::BareNccl;
use crate::error::ensure;
use crate::{
    DType, Executor, Flag, InOut, OpDesc, Place, Plan, PlanOptions, Program, Registry, Result, Runtime,
    Tensor, TensorSpec,
};

const OPERATORS: usize = 200;
const PATH_FLAG: Flag = Flag::DynamicStaticUnifiedComm;
/// A host's speed drifts by more than what is measured, so many neighbouring batches are compared.
const HOST_TIME_TURNS: usize = 51;

fn check_job(runtime: &Runtime) -> Result<()> {
    let fits = runtime.size() == 1 && matches!(runtime.place(), Place::Cuda(_));
    ensure!(fits, "this benchmark takes one rank and --device cuda");
    Ok(())
}

fn check_result(result: &Tensor, expected: &[f32]) -> Result<()> {
    ensure!(result.as_slice::<f32>()? == expected, "wrong result: {:?}", result.as_slice::<f32>()?);
    Ok(())
}

fn all_reduce(input: &str, output: &str) -> OpDesc {
    OpDesc::new("c_allreduce_sum").input("X", input).output("Out", output)
}

/// A chain of small operators, as one CUDA graph and launched one by one.
pub(super) fn replay(runtime: &Runtime) -> Result<Row> {
    const RUNS_TO_RECORD: usize = 3;
    check_job(runtime)?;
    let start: Vec<_> = (0..256).map(|index| index as f32).collect();
    let mut program = Program::new();
    program.declare_input("x0", TensorSpec::sized(DType::F32, &[start.len()])?);
    for index in 0..OPERATORS {
        let (input, output) = (format!("x{index}"), format!("x{}", index + 1));
        let op = |name| OpDesc::new(name).input("X", &input).output("Out", &output);
        program.push(match index % 4 {
            0 => op("scale").attr("bias", 1.0),
            1 => op("elementwise_add").input("Y", "x0"),
            2 => op("relu"),
            _ => all_reduce(&input, &output),
        });
    }
    let (last, rounds) = (format!("x{OPERATORS}"), (OPERATORS / 4) as f32);
    let prepare = |replay| {
        let options = PlanOptions::default().replay(replay);
        let mut executor = Executor::new(Plan::with_options(runtime, &program, &[&last], options)?);
        executor.feed("x0", &start[..])?;
        (0..RUNS_TO_RECORD).try_for_each(|_| executor.run())?;
        ensure!(executor.is_replaying() == replay, "CUDA did not record the plan");
        check_result(&executor.fetch(&last)?, &Vec::from_iter(start.iter().map(|x| x + rounds * (x + 1.0))))?;
        Ok(executor)
    };
    let mut executors = [prepare(true)?, prepare(false)?];
    let [time_us, launched_us] =
        median_times(runtime, |form, calls| time_calls(calls, || executors[form].run()))?;
    let speedup = launched_us / time_us;
    Ok(Row {
        title: format!("{OPERATORS} operators ({speedup:.2}x; {launched_us:.3} us one by one)"),
        fields: json!({"operators": OPERATORS, "one_by_one_us": launched_us, "speedup": speedup}),
        time_us,
    })
}

/// How an all-reduce of 8 bytes is made.
#[derive(Clone, Copy)]
struct Case {
    /// In a plan, which waits after its last; otherwise each is called by name and waited for.
    is_queued: bool,
    /// NCCL then launches nothing, so that the GPU hides none of the host's time.
    in_place: bool,
}

/// An all-reduce through the registry under each value of the flag, beside NCCL's own call.
pub(super) fn host_time(runtime: &Runtime) -> Result<Vec<Row>> {
    check_job(runtime)?;
    for unified in [true, false] {
        runtime.set_flag(PATH_FLAG, unified);
        runtime.create_ring(0, &[0])?;
    }
    let nccl = BareNccl::new(runtime.calc_stream())?;
    let cases = [(true, false), (true, true), (false, false), (false, true)];
    cases
        .into_iter()
        .map(|(is_queued, in_place)| Case { is_queued, in_place }.measure(runtime, &nccl))
        .collect()
}

impl Case {
    fn measure(self, runtime: &Runtime, nccl: &BareNccl) -> Result<Row> {
        const DATA: &[f32] = &[1.5, -2.0];
        let result = if self.in_place { "x" } else { "y" };
        let (mut program, desc) = (Program::new(), all_reduce("x", result));
        program.declare_parameter("x", TensorSpec::sized(DType::F32, &[DATA.len()])?);
        (0..OPERATORS).for_each(|_| _ = program.push(desc.clone()));
        let options = PlanOptions::default().replay(false);
        let mut executor = Executor::new(Plan::with_options(runtime, &program, &[result], options)?);
        executor.feed("x", DATA)?;
        let op = Registry::builtin().create(&desc)?;

        let (x, start) = (runtime.upload(DATA)?, if self.in_place { DATA } else { &[0.0; 2] });
        let (mut ours, mut theirs) = (runtime.upload(start)?, runtime.upload(start)?);
        let calls = if self.is_queued { OPERATORS } else { 1 };
        let mut batch = |contestant: usize, rounds| {
            runtime.set_flag(PATH_FLAG, contestant == 1);
            match contestant {
                0 if self.in_place => time_calls(1, || nccl.all_reduce((&mut theirs).into(), calls, rounds)),
                0 => time_calls(1, || nccl.all_reduce(InOut::from((&x, &mut theirs)), calls, rounds)),
                _ if self.is_queued => time_calls(rounds, || executor.run()),
                _ if self.in_place => {
                    time_calls(rounds, || op.call(runtime).in_place(&mut ours).run().map(drop))
                }
                _ => time_calls(rounds, || {
                    op.call(runtime).input("X", &x).output("Out", &mut ours).run().map(drop)
                }),
            }
        };
        let [bare, unified, legacy] = batch_times(runtime, HOST_TIME_TURNS, &mut batch)?;
        let per_call = |times| median(times) / calls as f64;
        let [extra_us, legacy_extra_us] = [&unified, &legacy]
            .map(|times| per_call(times.iter().zip(&bare).map(|(ours, bare)| ours - bare).collect()));
        let (nccl_us, time_us) = (per_call(bare), per_call(unified));
        check_result(&runtime.download(&theirs)?, DATA)?;
        check_result(&if self.is_queued { executor.fetch(result)? } else { runtime.download(&ours)? }, DATA)?;

        let issue = if self.is_queued { "queued by a plan" } else { "called by name and waited for" };
        let place = if self.in_place { "in place" } else { "out of place" };
        Ok(Row {
            title: format!(
                "{issue}, {place} ({extra_us:.3} us over the {nccl_us:.3} of NCCL alone; {legacy_extra_us:.3} on the legacy path)"
            ),
            fields: json!({
                "queued": self.is_queued, "in_place": self.in_place,
                "nccl_us": nccl_us, "extra_us": extra_us, "legacy_extra_us": legacy_extra_us,
            }),
            time_us,
        })
    }
}

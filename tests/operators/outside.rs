//! Another project's executor: operators by name, on its own buffers, and operators of its own.

use ringops::operator::{Args, CallKind, Inference, OpContext, OpDef, Operator, RingUse, Traffic};
use ringops::{
    DType, ErrorKind, Executor, OpDesc, Place, Plan, Program, Reduction, Registry, Result, TensorView,
    TensorViewMut,
};

use crate::on_each_device;
use crate::support::*;

/// The sum over the ring of each rank's X times its `weight`. It has only a CPU kernel.
struct WeightedSum {
    ring: RingUse,
    weight: f32,
}

impl Operator for WeightedSum {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, cx.input_of(0, &[DType::F32])?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (x, out) = (args.input(0)?.as_slice::<f32>()?, args.output(0)?.into_slice::<f32>()?);
        out.iter_mut().zip(x).for_each(|(out, x)| *out = x * self.weight);
        cx.ring(self.ring.id())?.all_reduce(out, Reduction::Sum)
    }

    fn ring(&self) -> Option<RingUse> {
        Some(self.ring)
    }

    fn traffic(&self, cx: &Inference<'_>) -> Result<Vec<Traffic>> {
        Ok(vec![Traffic::new(CallKind::AllReduce, cx.input(0)?).reduction(Reduction::Sum)])
    }
}

fn weighted_sum(name: &'static str) -> OpDef {
    let def = OpDef::new(name, "The sum of every rank's X times its weight", |attrs| {
        Ok(WeightedSum { ring: attrs.ring_use()?, weight: attrs.float("weight")? as f32 })
    });
    def.inputs(&["X"])
        .outputs(&["Out"])
        .attr("ring_id", 0)
        .attr("use_calc_stream", false)
        .required_attr("weight")
}

on_each_device! {
    #[vendor]
    fn a_registered_operator_runs_by_name_and_in_a_program(place) {
        on_ranks(place, 2, |runtime| {
            let mut registry = Registry::builtin().clone();
            registry.register(weighted_sum("weighted_sum")).unwrap();
            let desc = OpDesc::new("weighted_sum").attr("weight", 2 + runtime.rank() as i64);
            let x = tensor(DType::F32, &[2, 4], |index| small(runtime.rank(), index));
            let expected = tensor(DType::F32, &[2, 4], |index| 2.0 * small(0, index) + 3.0 * small(1, index));

            let (input, mut out) = (runtime.upload(&x).unwrap(), runtime.upload(&x).unwrap());
            registry.create(&desc).unwrap().call(runtime).input("X", &input).output("Out", &mut out).run().unwrap();
            assert_same(&runtime.download(&out).unwrap(), &expected);

            let mut program = Program::new();
            program.declare_input("x", *x.spec()).push(desc.input("X", "x").output("Out", "y"));
            let mut executor = Executor::new(Plan::with_options(runtime, &program, &["y"], ringops::PlanOptions::default().registry(&registry)).unwrap());
            executor.feed("x", &x).unwrap();
            executor.run().unwrap();
            assert_same(&executor.fetch("y").unwrap(), &expected);
        });
    }
}

#[test]
fn an_operator_runs_again_and_again_within_a_foreign_arena() {
    on_ranks(Place::Cpu, 2, |runtime| {
        let op = Registry::builtin().create(&OpDesc::new("c_allgather")).unwrap();
        for rows in [1, 3, 2] {
            let value = |rank: usize, index: usize| (100 * rank + index) as i32;
            let mut arena: Vec<_> = (0..20).map(|index| value(runtime.rank(), index)).collect();
            let (input, output) = arena.split_at_mut(7);
            // SAFETY: the two parts are large enough, disjoint, and not touched during the call.
            let (x, out) = unsafe {
                (
                    TensorView::from_raw(input.as_ptr().cast(), DType::I32, &[rows, 2], Place::Cpu),
                    TensorViewMut::from_raw(output.as_mut_ptr().cast(), DType::I32, &[4 * rows], Place::Cpu),
                )
            };
            let shapes = op.call(runtime).input("X", x.unwrap()).output("Out", out.unwrap()).run().unwrap();
            assert_eq!(shapes.get("Out").unwrap().dims(), [2 * rows, 2]);
            let expected =
                (0..20_usize).map(|index| match index.checked_sub(7).filter(|&at| at < 4 * rows) {
                    Some(at) => value(at / (2 * rows), at % (2 * rows)),
                    None => value(runtime.rank(), index),
                });
            assert_eq!(arena, expected.collect::<Vec<_>>());
        }
    });
}

#[test]
fn unknown_and_taken_names_are_refused() {
    let mut registry = Registry::builtin().clone();
    assert_mentions(registry.register(weighted_sum("barrier")).unwrap_err(), &["`barrier` is already"]);
    assert_mentions(
        registry.register(weighted_sum("new").in_place(1, 0)).unwrap_err(),
        &["slot that it lacks"],
    );
    registry.register(weighted_sum("new")).unwrap();
    assert!(registry.get("new").is_some() && Registry::builtin().get("new").is_none());

    let error = |desc| registry.create(&desc).err().unwrap();
    assert_eq!(error(OpDesc::new("c_alreduce_sum")).kind(), ErrorKind::Unavailable);
    assert_mentions(error(OpDesc::new("c_alreduce_sum")), &["did you mean `c_allreduce_sum`"]);
    assert_mentions(error(OpDesc::new("alltoall").attr("ringid", 1)), &["did you mean `ring_id`"]);
    assert_mentions(error(OpDesc::new("alltoall").attr("use_calc_stream", 1)), &["true or false"]);
    assert_mentions(error(OpDesc::new("new")), &["new", "`weight` is required"]);
}

#[test]
fn wrong_bindings_are_refused_before_anything_is_sent() {
    on_ranks(Place::Cpu, 2, |runtime| {
        let op = Registry::builtin().create(&OpDesc::new("c_allgather")).unwrap();
        let (x, mut out) = ([runtime.rank() as i32 + 5], [0_i32; 2]);
        let call = || op.call(runtime).input("X", &x[..]);
        assert_mentions(call().run().unwrap_err(), &["output Out is missing"]);
        assert_mentions(
            op.call(runtime).output("Out", &mut out[..]).run().unwrap_err(),
            &["input X is missing"],
        );
        assert_mentions(call().output("out", &mut out[..]).run().unwrap_err(), &["`out`", "has Out"]);
        assert_mentions(call().output("Out", &mut out[..1]).run().unwrap_err(), &["int32[2]", "int32[1]"]);
        assert_mentions(call().output("Out", &mut [0.0_f32; 2][..]).run().unwrap_err(), &["float32[2]"]);
        assert_mentions(op.call(runtime).in_place(&mut out[..]).run().unwrap_err(), &["not work in place"]);
        call().output("Out", &mut out[..]).run().unwrap();
        assert_eq!(out, [5, 6]);
    });
}

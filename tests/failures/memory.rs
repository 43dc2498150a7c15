//! Too little memory is an error, and /dev/shm does not matter.

use std::process::Command;
use std::{env, fs};

use ringops::{ErrorKind, Executor, OpDesc, Place, Plan, Program, Reduction, RuntimeOptions};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::assert_fails;
use crate::support::{TIMEOUT, assert_mentions, on_bare_ranks, processes};

fn limit(resource: Resource, bytes: u64) {
    setrlimit(resource, Rlimit { current: Some(bytes), ..getrlimit(resource) }).unwrap();
}

#[test]
fn a_tensor_that_one_rank_cannot_get_fails_the_plan_on_all() {
    on_bare_ranks(Place::Cpu, 3, |runtime| {
        let count = if runtime.rank() == 1 { 1_i64 << 47 } else { 1 };
        let mut program = Program::new();
        program.push(OpDesc::new("fill_constant").output("Out", "x").attr("shape", vec![count]));
        program.push(OpDesc::new("c_allreduce_sum").input("X", "x").output("Out", "x"));
        let outcome = Plan::new(runtime, &program, &["x"]).and_then(|plan| Executor::new(plan).run());
        let (kind, who) = match runtime.rank() {
            1 => (ErrorKind::OutOfMemory, "fill_constant"),
            _ => (ErrorKind::PeerLost, "rank 1 failed"),
        };
        assert_fails(outcome, kind, &[who, "out of memory"]);
    });
}

#[test]
fn no_room_to_map_a_ring_is_an_error_on_every_rank() {
    processes::run(2, false, |options| {
        let runtime = options.timeout(TIMEOUT).start().unwrap();
        if runtime.rank() == 0 {
            let outcome = runtime.world().and_then(|ring| ring.barrier());
            return assert_fails(outcome, ErrorKind::PeerLost, &["rank 1 failed", "shared memory"]);
        }
        let pages: u64 =
            fs::read_to_string("/proc/self/statm").unwrap().split(' ').next().unwrap().parse().unwrap();
        limit(Resource::As, pages * rustix::param::page_size() as u64);
        assert_fails(runtime.world(), ErrorKind::OutOfMemory, &["shared memory"]);
    });
}

#[test]
fn a_file_size_limit_is_an_error_and_no_signal() {
    processes::run(1, false, |options| {
        for bytes in [1 << 20, 0] {
            limit(Resource::Fsize, bytes);
            assert_fails(options.clone().start(), ErrorKind::OutOfMemory, &["shared memory", "ulimit -f"]);
        }
    });
}

#[test]
fn a_256_mib_all_reduce() {
    processes::run(2, false, |options: RuntimeOptions| {
        let runtime = options.timeout(TIMEOUT).start().unwrap();
        let mut data: Vec<i32> = (0..64 << 20).map(|index| index << runtime.rank()).collect();
        runtime.world().unwrap().all_reduce(&mut data[..], Reduction::Sum).unwrap();
        assert!(data.into_iter().eq((0..64 << 20).map(|index| 3 * index)));
    });
}

#[test]
#[ignore = "takes 4 GiB"]
fn slow_a_1_gib_all_reduce_takes_little_beside_its_tensors() {
    processes::run(2, false, |options: RuntimeOptions| {
        let runtime = options.timeout(TIMEOUT).start().unwrap();
        let input: Vec<i32> = (0..256 << 20).map(|index| index << runtime.rank()).collect();
        let mut output = vec![0; input.len()];
        runtime.world().unwrap().all_reduce((&input[..], &mut output[..]), Reduction::Sum).unwrap();
        assert!(output.into_iter().eq((0..256 << 20).map(|index| 3 * index)));
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let peak = status.split_whitespace().skip_while(|&word| word != "VmHWM:").nth(1).unwrap();
        let beside = peak.parse::<i64>().unwrap() - (2 << 20);
        println!("rank {}: {beside} KiB beside the tensors", runtime.rank());
        assert!(beside <= 16 << 10);
    });
}

#[test]
#[ignore = "needs root"]
fn root_a_small_or_full_dev_shm_does_not_matter() {
    for fill in ["true", "fallocate -l 64M /dev/shm/filler"] {
        let script = format!(
            "mount -t tmpfs -o size=64M tmpfs /dev/shm && {fill} && exec \"$0\" --exact memory::a_256_mib_all_reduce"
        );
        let mut command = Command::new("unshare");
        command
            .args(["--mount", "--propagation", "private", "sh", "-c", &script])
            .arg(env::current_exe().unwrap());
        assert_mentions(format!("{:?}", command.output().unwrap()), &["ok. 1 passed"]);
    }
}

//! Every way that data takes through shared memory gives the result of a plain loop, bit for bit.

mod support;

use std::io::{BufRead, BufReader};
use std::process::Child;
use std::time::Duration;

use ringops::{DType, Place, Reduction, Runtime, RuntimeOptions, Tensor};
use rustix::process::{Pid, Signal, kill_process};
use support::*;

#[derive(Clone, Copy)]
enum Memory {
    Private,
    Arena,
    /// In the arena on every rank but the last.
    Mixed,
}

struct Round<'a> {
    runtime: &'a Runtime,
    memory: Memory,
    number: usize,
}

impl Round<'_> {
    fn value(&self, rank: usize, index: usize) -> f32 {
        noise(100 * self.number + rank, index) as f32
    }

    fn sum(&self, index: usize) -> f32 {
        (0..self.runtime.size()).map(|rank| self.value(rank, index)).sum()
    }

    /// This rank's values, after one spare element that moves them off a cache line.
    fn buffer(&self, count: usize) -> Tensor {
        let (rank, size) = (self.runtime.rank(), self.runtime.size());
        let mut tensor = match self.memory {
            Memory::Private => Tensor::zeros(DType::F32, &[1 + count]),
            Memory::Mixed if rank == size - 1 => Tensor::zeros(DType::F32, &[1 + count]),
            _ => Tensor::zeros_in(&self.runtime.shared_allocator(), DType::F32, &[1 + count]),
        }
        .unwrap();
        elements(&mut tensor).iter_mut().enumerate().for_each(|(index, to)| *to = self.value(rank, index));
        tensor
    }

    fn run_collectives(&self, block: usize) {
        let (ring, rank, size) = (self.runtime.world().unwrap(), self.runtime.rank(), self.runtime.size());
        let (whole, root) = (block * size, self.number % size);
        let (mut input, mut output) = (self.buffer(whole), self.buffer(whole));
        let (input, output) = (elements(&mut input), elements(&mut output));
        let check = |call: &str, found: &[f32], expected: &dyn Fn(usize) -> f32| {
            let wrong = (0..found.len()).find(|&index| found[index].to_bits() != expected(index).to_bits());
            assert_eq!(wrong, None, "{call} of {block} a rank, on rank {rank} of {size}");
        };

        ring.all_reduce((&*input, &mut *output), Reduction::Sum).unwrap();
        check("all_reduce", output, &|index| self.sum(index));
        ring.all_to_all(&*input, &mut *output).unwrap();
        check("all_to_all", output, &|index| self.value(index / block, rank * block + index % block));
        ring.all_gather((&input[..block], &mut *output)).unwrap();
        check("all_gather", output, &|index| self.value(index / block, index % block));
        ring.reduce_scatter(&*input, &mut output[..block], Reduction::Sum).unwrap();
        check("reduce_scatter", &output[..block], &|index| self.sum(rank * block + index));
        ring.broadcast((&*input, &mut *output), root).unwrap();
        check("broadcast", output, &|index| self.value(root, index));
        ring.reduce((&*input, &mut *output), Reduction::Sum, root).unwrap();
        if rank == root {
            check("reduce", output, &|index| self.sum(index));
        }
        check("the input", input, &|index| self.value(rank, index));

        output.copy_from_slice(input);
        ring.all_gather(&mut *output).unwrap();
        check("all_gather in place", output, &|index| self.value(index / block, index));
        output.copy_from_slice(input);
        ring.broadcast(&mut *output, root).unwrap();
        check("broadcast in place", output, &|index| self.value(root, index));
        ring.all_reduce(&mut *input, Reduction::Sum).unwrap();
        check("all_reduce in place", input, &|index| self.sum(index));
    }
}

fn elements(tensor: &mut Tensor) -> &mut [f32] {
    &mut tensor.view_mut().into_slice().unwrap()[1..]
}

fn run_rounds(size: usize, memories: &[Memory], blocks: &[usize]) {
    on_ranks(Place::Cpu, size, |runtime| {
        let cases = memories.iter().flat_map(|&memory| blocks.iter().map(move |&block| (memory, block)));
        for (number, (memory, block)) in cases.enumerate() {
            Round { runtime, memory, number }.run_collectives(block);
        }
    });
}

#[test]
fn sizes_around_each_threshold_in_any_memory() {
    let memories = [Memory::Private, Memory::Mixed, Memory::Arena, Memory::Private];
    for size in [1, 2, 3, 5] {
        run_rounds(size, &memories, &[0, 1, 6, 13, 1024, 4096, 4097, 32_768, 70_001]);
    }
}

#[test]
fn outputs_that_bypass_the_caches() {
    run_rounds(2, &[Memory::Private, Memory::Arena], &[(2 << 20) + 3]);
    run_rounds(3, &[Memory::Private, Memory::Arena], &[700_001]);
}

/// Ranks are processes, since one call at a time has a process's helpers. They need not have equally many.
#[test]
fn helper_threads_leave_every_result_the_same() {
    for (size, block) in [(2, (1 << 20) + 3), (3, 180_001)] {
        processes::run(size, false, |options| {
            let helpers = [7, 2, 1][std::env::var("RANK").unwrap().parse::<usize>().unwrap()];
            processes::set_helper_threads(&helpers.to_string());
            let runtime = &options.timeout(TIMEOUT).start().unwrap();
            for (number, memory) in [Memory::Private, Memory::Arena, Memory::Mixed].into_iter().enumerate() {
                Round { runtime, memory, number }.run_collectives(block);
            }
            let name = |thread: std::fs::DirEntry| std::fs::read_to_string(thread.path().join("comm")).ok();
            let names = std::fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name);
            assert_eq!(names.filter(|name| name == "ringops-helper\n").count(), helpers);
        });
    }
}

#[test]
fn a_bad_number_of_helper_threads_is_named() {
    for text in ["8", "two"] {
        processes::run(1, false, |options| {
            processes::set_helper_threads(text);
            let error = options.start().unwrap().world().err().unwrap().to_string();
            assert!(
                error.contains(&format!("RINGOPS_HELPER_THREADS is `{text}`, not a number from 0 to 7")),
                "{error}"
            );
        });
    }
}

/// A ring's first calls of a size take turns between staging and the kernel's copy.
#[test]
fn large_private_gathers_are_the_same_either_way() {
    for size in [2, 3] {
        run_rounds(size, &[Memory::Private, Memory::Private, Memory::Mixed, Memory::Private], &[140_001]);
    }
}

/// After a call in which the kernel copied, a rank that is early copies its own block first. Each kind of
/// gather takes its turns by itself, so that the next call goes either way.
#[test]
fn large_private_gathers_are_right_whichever_rank_is_late() {
    const BLOCK: usize = 140_001;
    for late in 0..3 {
        on_ranks(Place::Cpu, 3, |runtime| {
            let ring = runtime.world().unwrap();
            for call in 0..8 {
                let value = |from: usize, index: usize| (index + 7 * from + 31 * call) as i32;
                let input = Vec::from_iter((0..3 * BLOCK).map(|index| value(ring.rank(), index)));
                let mut output = vec![-1; 3 * BLOCK];
                if ring.rank() == late {
                    std::thread::sleep(Duration::from_millis(5));
                }
                let start = if call % 2 == 0 {
                    ring.all_to_all(&input[..], &mut output[..]).unwrap();
                    ring.rank() * BLOCK
                } else {
                    ring.all_gather((&input[..BLOCK], &mut output[..])).unwrap();
                    0
                };
                let expected = (0..3 * BLOCK).map(|index| value(index / BLOCK, start + index % BLOCK));
                assert!(output.into_iter().eq(expected), "call {call}");
            }
        });
    }
}

/// As a container's rules may, for the calling thread.
fn forbid_reading_other_processes() {
    use libc::*;
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, SYS_process_vm_readv as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | EPERM as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW),
    ];
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel only reads the program.
    assert_eq!(unsafe { prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER as c_ulong, &raw const program) }, 0);
}

#[test]
fn all_ranks_stage_if_the_kernel_refuses_one() {
    on_ranks(Place::Cpu, 3, |runtime| {
        if runtime.rank() == 1 {
            forbid_reading_other_processes();
        }
        (0..3).for_each(|number| Round { runtime, memory: Memory::Private, number }.run_collectives(140_001));
    });
}

#[test]
fn peers_follow_an_arena_through_many_chunks() {
    on_ranks(Place::Cpu, 2, |runtime| {
        for number in 0..3 {
            drop(Tensor::zeros_in(&runtime.shared_allocator(), DType::U8, &[130 << 20]).unwrap());
            Round { runtime, memory: Memory::Arena, number }.run_collectives(10_000);
        }
    });
}

#[test]
fn ranks_that_lend_buffers_of_different_sizes_are_told_so() {
    on_ranks(Place::Cpu, 2, |runtime| {
        let round = Round { runtime, memory: Memory::Arena, number: 0 };
        round.run_collectives(10_000);
        let mut data = round.buffer(20_000 + runtime.rank());
        let cause = runtime.world().unwrap().all_reduce(elements(&mut data), Reduction::Sum).unwrap_err();
        assert_mentions(cause, &["count", "20000", "20001"]);
    });
}

/// By how much rank 1 is ahead in the call after the announcement, if the buffers are private.
const LEAD: Duration = Duration::from_millis(200);

/// Gathers until that fails, and then spoils its input, as any caller may.
fn gather_until_failure(options: RuntimeOptions, memory: Memory, announced_after: usize) {
    const BLOCK: usize = 4 << 20;
    let runtime = options.timeout(TIMEOUT).start().unwrap();
    let round = Round { runtime: &runtime, memory, number: 0 };
    let (mut input, mut output, ring) =
        (round.buffer(BLOCK), round.buffer(2 * BLOCK), runtime.world().unwrap());
    // Only now, since starting and filling the buffers can take a rank longer.
    ring.set_timeout(Duration::from_secs(3));
    let (input, output) = (elements(&mut input), elements(&mut output));
    let mut calls = 0;
    while ring.all_gather((&*input, &mut *output)).is_ok() {
        assert_eq!(
            [output[BLOCK - 1], output[2 * BLOCK - 1]],
            [0, 1].map(|rank| round.value(rank, BLOCK - 1))
        );
        calls += 1;
        if calls == announced_after {
            println!("lending");
            if matches!(memory, Memory::Private) && ring.rank() == 0 {
                std::thread::sleep(LEAD);
            }
        }
    }
    input.fill(-1.0);
    println!("spoiled");
    // The kernel can read that input only while this process lives.
    std::io::stdin().lines().for_each(drop);
}

fn await_line(rank: &mut Child, text: &str) {
    assert!(BufReader::new(rank.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap() == text));
}

#[test]
fn a_rank_that_resumes_after_its_peer_gave_up_gets_no_wrong_result() {
    // Nearly all of a rank's time goes into copying.
    stop_and_resume(|options| gather_until_failure(options, Memory::Arena, 3), Duration::from_millis(20));
}

#[test]
fn nor_does_one_that_resumes_before_the_kernels_copy() {
    // The second call takes that way. Rank 1 has offered its input, and waits for rank 0, when it is stopped.
    stop_and_resume(|options| gather_until_failure(options, Memory::Private, 1), LEAD / 2);
}

fn stop_and_resume(rank: fn(RuntimeOptions), delay: Duration) {
    let Some(mut ranks) = processes::spawn(2, false, rank) else { return };
    let (mut slow, mut quick) = (ranks.pop().unwrap(), ranks.pop().unwrap());
    await_line(&mut slow, "lending");
    std::thread::sleep(delay);
    kill_process(Pid::from_child(&slow), Signal::STOP).unwrap();
    await_line(&mut quick, "spoiled");
    kill_process(Pid::from_child(&slow), Signal::CONT).unwrap();
    let resumed = slow.wait_with_output().unwrap();
    assert!(resumed.status.success(), "{}", String::from_utf8_lossy(&resumed.stderr));
    assert!(quick.wait().unwrap().success());
}

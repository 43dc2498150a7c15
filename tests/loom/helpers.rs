//! A caller's parts, which a helper thread may take.

use loom::cell::Cell;

use crate::handover::Handover;

#[derive(Default)]
struct Memory {
    handover: Handover,
    input: Cell<u64>,
    total: Cell<u64>,
}

#[test]
fn each_part_is_done_once_by_the_caller_or_its_helper() {
    crate::explore(2, Memory::default, |Memory { handover, input, total }, thread| {
        let work = || total.set(total.get() + input.get());
        for part in 1..=2 {
            if thread == 1 {
                if handover.take() {
                    work();
                    handover.finish();
                }
                continue;
            }
            input.set(part);
            handover.post();
            if handover.take_back() {
                work();
            }
            while !handover.is_idle() {
                loom::thread::yield_now();
            }
            assert_eq!(total.get(), part * (part + 1) / 2);
        }
    });
}

use std::os::unix::process::parent_id;

use ringops::{DType, Place, Reduction};

use crate::collectives::{Comparison, deterministic, random, special};
use crate::support::{TIMEOUT, processes};

#[test]
#[ignore = "needs a GPU"]
fn gpu_reductions_on_nccl_have_the_bits_of_shm_under_the_flag() {
    // Two ranks swap all their data; three cut it into shares.
    for size in [2, 3] {
        processes::run(size, true, |options| {
            let options = deterministic(options).timeout(TIMEOUT).place(Place::Cuda(0)).engine("nccl");
            let rings = Comparison::start(options, &format!("reference-{}-{size}", parent_id()));
            for count in [0, 1, 1000, 300_001] {
                for dtype in [DType::BF16, DType::F32] {
                    rings.check_reductions(dtype, count, Reduction::Sum, random);
                }
            }
            rings.check_every_reduction(1001, random);
            rings.check_every_reduction(1001, special);
            // More than the staging memory holds.
            rings.check_reductions(DType::F64, 9_000_001, Reduction::Sum, random);
            rings.tested.finish().unwrap();
        });
    }
}

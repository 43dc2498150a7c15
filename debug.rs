//! `Debug` for the public handles, whose fields would say too much or cannot be printed.

use std::fmt;

use crate::operator::{Args, Attrs, Inference, OpContext, OpDef};
use crate::vendor::Call;
use crate::*;

/// Prints each type's name, and what the listed methods return.
macro_rules! debug_by_methods {
    ($($type:ident $(<$($lifetime:lifetime),+>)? { $($method:ident),* })+) => {$(
        impl fmt::Debug for $type $(<$($lifetime),+>)? {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($type))
                    $(.field(stringify!($method), &self.$method()))*
                    .finish_non_exhaustive()
            }
        }
    )+};
}

debug_by_methods! {
    Allocator { place }
    Args<'_> {}
    Attrs<'_> {}
    Call<'_> { stream }
    CommContext<'_> { ring }
    CommContextManager<'_> {}
    DeviceContext { place }
    Exchange<'_, '_> {}
    Executor<'_> {}
    Inference<'_> { ring_rank, ring_size }
    Invocation<'_> {}
    LegacyTable<'_> {}
    Op { name }
    OpContext<'_> { place }
    OpDef { name }
    ParallelContext<'_> {}
    Plan<'_> {}
    PlanOptions<'_> {}
    PrefixStore<'_> { scope }
    ProcessGroup<'_> { ring }
    Registry {}
    Ring<'_> { rank, members }
    Runtime { rank, size, place }
    RuntimeOptions { rank, size }
    Stream { place }
    Task<'_> {}
    Verifier<'_> {}
}

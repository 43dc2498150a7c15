//! The context manager, and what a context holds.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use ringops::{AllocatorKind, DType, ErrorKind, Place, PrefixStore, Result, Store, Tensor};

use crate::calls::gathered;
use crate::on_each_device;
use crate::support::*;

on_each_device! {
    #[vendor]
    fn a_context_is_made_once_and_has_five_allocators(place) {
        on_bare_ranks(place, 2, |runtime| {
            let (manager, rank) = (runtime.context_manager(), runtime.rank());
            manager.set_device_id(0).unwrap();
            assert!(!manager.has("experts"));
            assert_mentions(manager.get("experts").err().unwrap(), &["no context `experts`"]);
            manager.create_comm_context(runtime.store(), "experts", 1 - rank, 2).unwrap();
            // Alone, so it would wait for ever if it did anything.
            if rank == 0 {
                manager.create_comm_context(runtime.store(), "experts", 0, 2).unwrap();
            }
            let context = manager.get("experts").unwrap();
            assert_eq!(gathered(&context.ring(), rank), [1, 0]);

            let device = context.device_context();
            assert_eq!((device.place(), device.stream().place()), (place, place));
            for (kind, home, holds_memory) in [
                (AllocatorKind::Device, place, true),
                (AllocatorKind::Host, Place::Cpu, true),
                (AllocatorKind::Pinned, Place::Cpu, true),
                (AllocatorKind::Zero, place, false),
                (AllocatorKind::HostZero, Place::Cpu, false),
            ] {
                let zeros = |dims| Tensor::zeros_in(device.allocator(kind), DType::I32, dims);
                assert_eq!(zeros(&[0, 3]).unwrap().place(), home);
                if holds_memory {
                    assert_eq!(values(&runtime.download(&zeros(&[2, 3]).unwrap()).unwrap()), [0.0; 6]);
                } else {
                    assert_mentions(zeros(&[2, 3]).unwrap_err(), &["zero-size allocator", "24 bytes"]);
                }
            }

            assert!(manager.release("experts") && !manager.release("experts") && !manager.has("experts"));
            assert_eq!(gathered(&context.ring(), rank), [1, 0]);
        });
    }
}

#[test]
fn a_key_that_spells_an_id_serves_that_ring() {
    on_bare_ranks(Place::Cpu, 4, |runtime| {
        runtime.set_flag(UNIFIED, true);
        let (manager, rank) = (runtime.context_manager(), runtime.rank());
        manager.create_comm_context(runtime.store(), "07", rank, 4).unwrap();
        assert!(!manager.has("7") && runtime.ring(7).is_err());
        let store = PrefixStore::new(format!("half {}", rank / 2), runtime.store());
        manager.create_comm_context(&store, "7", rank % 2, 2).unwrap();
        assert_eq!(gathered(&runtime.ring(7).unwrap(), rank), [rank & 2, rank | 1]);
    });
}

#[derive(Default)]
struct Table(Mutex<HashMap<String, Vec<u8>>>);

impl Store for Table {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.lock().unwrap().insert(key.to_owned(), value.to_vec());
        Ok(())
    }

    fn get(&self, key: &str, _: Duration) -> Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}

#[test]
fn the_id_goes_through_the_callers_store_each_time() {
    let table = Table::default();
    on_threads(3, |options| {
        let runtime = with_flag(options, true).start().unwrap();
        let (manager, rank) = (runtime.context_manager(), runtime.rank());
        for first in 0..3 {
            manager.create_comm_context(&table, "own", (rank + 3 - first) % 3, 3).unwrap();
            assert_eq!(gathered(&manager.get("own").unwrap().ring(), rank)[0], first);
            manager.release("own");
        }
    });
    assert_eq!(table.0.lock().unwrap().len(), 3);
}

#[test]
fn impossible_positions_and_sizes_are_refused() {
    on_bare_ranks(Place::Cpu, 1, |runtime| {
        let create =
            |rank, size| runtime.context_manager().create_comm_context(runtime.store(), "0", rank, size);
        assert_mentions(create(1, 1).unwrap_err(), &["no position 1"]);
        assert_mentions(create(0, 0).unwrap_err(), &["a ring of 0"]);
        assert_mentions(create(0, usize::MAX).unwrap_err(), &["cannot have a ring"]);
        create(0, 1).unwrap();
    });
}

#[test]
fn ranks_that_disagree_on_a_context_are_all_told() {
    for (seats, words) in
        [([(0, 3), (1, 3), (1, 3)], "both claim position 1"), ([(0, 3), (1, 2), (2, 3)], "size")]
    {
        on_bare_ranks(Place::Cpu, 3, |runtime| {
            let (position, size) = seats[runtime.rank()];
            let error = runtime
                .context_manager()
                .create_comm_context(runtime.store(), "0", position, size)
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            assert_mentions(error, &[words]);
        });
    }
}

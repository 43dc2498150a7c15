//! Every operator, by name, under both values of the flag.

#[path = "../support/mod.rs"]
mod support;

mod allgather;
mod allreduce;
mod alltoall;
mod blocks;
mod broadcast;
mod class_center_sample;
mod experts;
mod glue;
mod last_axis;
mod losses;
mod outside;
mod reduce;
mod reference;
mod ring_setup;
mod scatter;
mod send_recv;
mod sizes;
mod synchronize;

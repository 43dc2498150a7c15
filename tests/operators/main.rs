//! Every operator, by name, under both values of the flag.

#[path = "../support/mod.rs"]
mod support;

mod allreduce;
mod class_center_sample;
mod glue;
mod losses;

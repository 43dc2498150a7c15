"""Checks of the sharded functions and of PartialFC. Each takes a `Rig`, and holds on any number of ranks."""

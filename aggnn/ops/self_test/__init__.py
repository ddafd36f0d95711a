"""The self-test that compares a backend's primitives with the reference, for `aggnn info` and before first use."""

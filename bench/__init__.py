"""Benchmarks. `docs/performance.md` describes the workloads, and `scripts/bench` runs them."""

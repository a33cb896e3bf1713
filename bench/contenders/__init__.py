"""The same workloads, written for each system. A trial runs one in a process of its own, which prints its figures."""

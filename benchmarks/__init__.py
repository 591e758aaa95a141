"""Speed and memory, against peers in the same run. `make bench` runs them all; docs/performance.md has the figures."""

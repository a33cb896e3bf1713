"""Black-box probes of the guarantees, for Onceward and its peers. See README.md."""

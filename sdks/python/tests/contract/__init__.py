"""The tests that every adapter passes. `docs/frameworks.md` states the contract, and `rows.py` lists the adapters."""

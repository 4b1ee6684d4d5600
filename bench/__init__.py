"""The benchmark suite of mmd-cuda. `python -m bench --help` lists its options."""

"""The paper's Table 1: `python -m bench.table1`."""

from bench.accuracy.table1 import main

if __name__ == "__main__":
    main()

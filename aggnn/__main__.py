"""`python -m aggnn`, which is also how `torchrun -m` and `accelerate launch -m` start it."""

from aggnn.cli import main

main()

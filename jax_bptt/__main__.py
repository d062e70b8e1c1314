import sys

from jax_bptt.cli.main import main

sys.exit(main())

"""Entry point of ``python -m sslbench`` and ``torchrun -m sslbench``."""

from sslbench.cli.main import main

if __name__ == "__main__":
    main()

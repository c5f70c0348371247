"""`python -m ck_mlir` is `ck-mlir`."""

from ck_mlir.cli import main

raise SystemExit(main())

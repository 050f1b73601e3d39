import sys

from tcompiler.cli import main

sys.exit(main())

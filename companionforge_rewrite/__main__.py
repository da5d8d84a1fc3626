import sys

from companionforge_rewrite.cli import main

sys.exit(main())

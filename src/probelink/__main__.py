import sys

from probelink.cli import main

sys.exit(main(sys.argv[1:]))

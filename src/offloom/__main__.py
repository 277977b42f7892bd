"""`python -m offloom`"""

from offloom.cli.entry import main

main()

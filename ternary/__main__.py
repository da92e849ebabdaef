from ternary.cli import main

main()

from flowrt.cli import main

main()
